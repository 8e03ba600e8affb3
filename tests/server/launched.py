"""`structgen serve` in a process of its own, on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.server.live import LiveServer, wait_until

ROOT = Path(__file__).parents[2]
_CORES = {"structgen.engine.ipc.main", "structgen.engine.core_process"}  # The second is that of 7c64b10.


class LaunchedServer(LiveServer):
    """Listens when constructed, and serves once `wait_ready` returns. A context manager.

    `checkout` is another tree whose server to run, and `entry` what Python runs in place of the command's module.
    """

    def __init__(self, model, *flags, checkout=None, entry=("-m", "structgen.cli.main")):
        paths = [checkout, checkout / "grammars", checkout / "kernels"] if checkout else []
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} if checkout else None
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            command = [sys.executable, *entry, "serve", "--model", model, "--port", "0", *flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=checkout or ROOT, env=env)
        super().__init__(self._wait_for_log(r"(http://\S+)/health")[1])

    def wait_ready(self):
        self._wait_for_log("Ready: ")
        return self

    def log(self):
        return self._log.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def core(self):
        return next((child for child in self.children() if _CORES.intersection(child.cmdline())), None)

    def _wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log()
            return re.search(pattern, self.log())

        return wait_until(found, timeout_s=280)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
