"""The server that the cases share, for as long as they leave it as they found it."""

import contextlib
import re

import httpx

from benchmarks.server.probes import small_body
from benchmarks.server.tiny import CONTEXT, launch_tiny
from benchmarks.server.usage import MIB, Usage
from tests.server.live import wait_until

_MOST_KEPT = 100 * MIB
_SETTLE_S = 20
_EXTRACT = {"text": "a", "json_schema": {"type": "boolean"}}


class Stage:
    """A process seldom gives freed memory back, and that would hide a later case's. So a swollen server is replaced."""

    def __init__(self, folder, checkout=None):
        self._folder, self.checkout = folder, checkout
        self._stack = contextlib.ExitStack()
        self._is_fit = False

    def set_for(self, case=None):
        """Have `server` and its `usage` ready."""
        entry = {"entry": [case.entry]} if case and case.entry else {}
        if self._is_fit and not entry and self.usage.total_bytes() < self._fresh_bytes + _MOST_KEPT:
            return
        self.close()
        flags = ["--max-total-tokens", str(4 * CONTEXT)]
        self.server = self._stack.enter_context(launch_tiny(self._folder, *flags, checkout=self.checkout, **entry))
        self.server.wait_ready()
        self._use_each_part()
        self.usage = Usage(self.server)
        self._fresh_bytes, self._is_fit = self.usage.total_bytes(), True

    def recovers(self):
        """Whether the server falls idle, and then serves a new schema and an extraction. If not, it prints why."""
        self._is_fit = False
        try:
            wait_until(lambda: not any(map(self.server.state().get, ("in_flight", "running"))), _SETTLE_S)
            self._use_each_part()
            self._is_fit = True
        except (AssertionError, httpx.HTTPError, KeyError) as error:
            notable = [line for line in self.server.log().splitlines() if not re.search("INFO (GET|POST)", line)]
            print(repr(error)[:300], *notable[-20:], sep="\n")
        return self._is_fit

    def close(self):
        self._stack.close()
        self._is_fit = False

    def _use_each_part(self):
        """This also starts the workers that no case should be charged for."""
        self.server.generate(**small_body(compiles=True))
        self.server.http.post("/extract", json=_EXTRACT).raise_for_status()
