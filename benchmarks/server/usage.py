"""The memory and CPU time of all of a server's processes."""

import contextlib
import itertools
import threading

import psutil

MIB = 1 << 20
_TICK_S = 0.02
_TICKS_A_CENSUS = 10


class Usage:
    """The first process and the model's count by resident size. Workers share pages, so they count by their share."""

    def __init__(self, server):
        self._server = server
        self._large = [psutil.Process(server.process.pid), server.core()]

    def large_bytes(self):
        """Of the first process, and of the model's. Cheap to read."""
        return _each(self._large, lambda process: process.memory_info().rss)

    def worker_bytes(self):
        workers = [child for child in self._server.children() if child not in self._large]
        return sum(_each(workers, lambda process: process.memory_full_info().pss))

    def total_bytes(self):
        return sum(self.large_bytes()) + self.worker_bytes()

    def cpu_seconds(self):
        """With that of the workers that have ended."""
        return sum(_each([self._large[0], *self._server.children()], lambda process: sum(process.cpu_times()[:4])))


class Peak:
    """While its context is open, `added_bytes` follows the most memory beyond that at the start."""

    def __init__(self, usage):
        self._usage = usage
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow)
        self.added_bytes = 0

    def __enter__(self):
        self._before = self._usage.total_bytes()
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stopped.set()
        self._thread.join()
        self._note(self._usage.total_bytes())

    def _follow(self):
        for tick in itertools.count():
            if tick % _TICKS_A_CENSUS == 0:
                workers = self._usage.worker_bytes()
            self._note(sum(self._usage.large_bytes()) + workers)
            if self._stopped.wait(_TICK_S):
                return

    def _note(self, total):
        self.added_bytes = max(self.added_bytes, total - self._before)


def _each(processes, read):
    values = []
    for process in processes:
        with contextlib.suppress(psutil.Error):  # It has just ended.
            values.append(read(process))
    return values
