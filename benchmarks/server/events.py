"""What befalls the server while a case runs. Each is a context manager around the requests, given the server."""

import contextlib
import itertools
import os
import resource
import socket
import threading
import time

import psutil

_SPARE_DESCRIPTORS = 300  # More than the server keeps, or it would turn the case's own connection away.


@contextlib.contextmanager
def nothing(server):
    yield


@contextlib.contextmanager
def killed_workers(server):
    """In mid-compile, all the server's processes are killed but the first and the model's."""

    def kill():
        core = server.core()
        for child in server.children():
            with contextlib.suppress(psutil.Error):
                if child != core and core not in child.parents():
                    child.kill()

    timer = threading.Timer(0.15, kill)
    timer.start()
    yield
    timer.join()


@contextlib.contextmanager
def no_descriptors(server):
    pid = server.process.pid
    time.sleep(0.2)  # For the case's connections to be accepted.
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(n for n in itertools.count() if n not in used), limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def idle_connections(server, count):
    """So many connections that send nothing, or as many as this process may open. They come and go in 10 s each."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        for number in range(min(count, most - _SPARE_DESCRIPTORS)):
            if number % 100 == 0:
                time.sleep(0.05)
                stack.callback(time.sleep, 0.05)
            stack.enter_context(socket.create_connection((server.http.base_url.host, server.http.base_url.port)))
        yield
