"""Gives each constrained sample its matcher, on threads, since loading a grammar or a source can take long."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.masks.thought import ThoughtLimit
from structgen.engine.core.sample import CoreSample, Settled
from structgen.host.priority import lower_thread_priority
from structgen_grammars import GrammarCompiler, Matcher
from structgen_grammars.backends.select import loaded_bytes
from structgen_grammars.matching.memo.matcher import MaskMemo

SLICE_S = 0.05  # Of CPU time.
_LARGE_BYTES = 4 << 20  # A grammar and source that load to more have threads of their own, so others never wait.

_Bound = dict[Guide, Settled]  # Each with its opening forced text.


class _Loaded(NamedTuple):
    """One copy of a grammar in memory, which matchers share."""

    key: Hashable
    size_bytes: int


@dataclass(eq=False)
class _Request:
    unbound: deque[CoreSample] = field(default_factory=deque)
    is_binding: bool = False
    awaited: CoreSample | None = None  # The first of the last slice, until it has a slot.
    loaded: Counter[_Loaded] = field(default_factory=Counter)  # How many live samples use each.


def _is_large(sample: CoreSample) -> bool:
    spec = sample.spec
    return spec.constraint is not None and loaded_bytes(spec.constraint, spec.source) > _LARGE_BYTES


class Binder:
    """Binds a request's samples for one slice of time. The rest wait until the first of that slice has a slot, or ends.

    They also wait while the request's live samples hold several grammars, of more than `max_loaded_bytes` together.
    So a large batch of costly matchers neither keeps the threads from other requests nor holds memory for them all.
    `start` gets each guide and its opening forced text, on the loop, which `post` reaches.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        jumps_forward: bool,
        max_loaded_bytes: int,
        post: Callable[[Callable[[], None]], None],
        start: Callable[[Guide, Settled], None],
    ) -> None:
        self._compiler = compiler
        self._jumps_forward = jumps_forward
        self._max_loaded_bytes = max_loaded_bytes
        self._post = post
        self._start = start
        self._memo = MaskMemo(compiler.vocabulary)
        self._light = ThreadPoolExecutor(2, "structgen-bind", lower_thread_priority)
        self._heavy = ThreadPoolExecutor(2, "structgen-bind-heavy", lower_thread_priority)
        self._requests: dict[str, _Request] = {}
        self._loaded_for: dict[CoreSample, _Loaded] = {}
        self._lock = threading.Lock()

    def bind(self, samples: list[CoreSample]) -> None:
        """Start on these samples. Any thread may call this."""
        if len(samples) == 1 and not samples[0].spec.request:  # The usual request, which has no rest to hold back.
            self._submit(deque(samples), self._start_all)
            return
        with self._lock:
            for sample in samples:
                self._requests.setdefault(sample.request, _Request()).unbound.append(sample)
            for name in dict.fromkeys(sample.request for sample in samples):
                self._go_on(name)

    def go_on_after(self, samples: Iterable[CoreSample]) -> None:
        """These samples have got a slot or ended."""
        with self._lock:
            for sample in samples:
                if request := self._requests.get(sample.request):
                    if request.awaited is sample:
                        request.awaited = None
                    if loaded := sample.finish and self._loaded_for.pop(sample, None):
                        request.loaded[loaded] -= 1
                        if not request.loaded[loaded]:
                            del request.loaded[loaded]
                    self._go_on(sample.request)

    def close(self) -> None:
        self._light.shutdown(cancel_futures=True)
        self._heavy.shutdown(cancel_futures=True)

    def _go_on(self, name: str) -> None:
        request = self._requests[name]
        if request.is_binding or request.awaited:
            return
        if not request.unbound:
            if not request.loaded:
                del self._requests[name]
        elif len(request.loaded) < 2 or sum(each.size_bytes for each in request.loaded) < self._max_loaded_bytes:
            request.is_binding = True
            self._submit(request.unbound, partial(self._hand_over, name))

    def _submit(self, unbound: deque[CoreSample], then: Callable[[_Bound], None]) -> None:
        """Bind a slice, and have the loop call `then`. The loop ends if the task fails."""
        with suppress(RuntimeError):  # The core has shut down.
            heavy = _is_large(unbound[0])
            task = (self._heavy if heavy else self._light).submit(self._bind_slice, unbound, heavy)
            task.add_done_callback(lambda done: done.cancelled() or self._post(lambda: then(done.result())))

    def _bind_slice(self, unbound: deque[CoreSample], heavy: bool) -> _Bound:
        bound: _Bound = {}
        deadline = time.thread_time() + SLICE_S
        while unbound and (heavy or not _is_large(unbound[0])) and not (bound and time.thread_time() > deadline):
            if (sample := unbound.popleft()).finish is not None:
                continue
            try:
                guide, opening = self._begun(sample)
                bound[guide] = opening
            except BaseException as error:
                guide = Guide(sample)
                bound[guide] = guide.failure(error)
        return bound

    def _begun(self, sample: CoreSample) -> tuple[Guide, Settled]:
        vocabulary, thought = self._compiler.vocabulary, sample.spec.thought
        guide = Guide(sample, self._new_matcher(sample), vocabulary, self._jumps_forward)
        if thought is not None:
            limit = ThoughtLimit(sample, thought, vocabulary)
            guide.begin_thought(limit, self._compiler.bind(thought.grammar).matcher() if thought.grammar else None)
        return guide, guide.catch_up()

    def _new_matcher(self, sample: CoreSample) -> Matcher | None:
        spec = sample.spec
        if spec.constraint is None:
            return None
        grammar = self._compiler.bind(spec.constraint)
        if spec.finish_within_budget:
            return grammar.budget_matcher(spec.sampling.max_new_tokens, spec.source)
        return self._memo.wrap(spec.constraint, grammar.matcher(source=spec.source))

    def _hand_over(self, name: str, bound: _Bound) -> None:
        wanted = [guide for guide in bound if guide.sample.finish is None]
        with self._lock:
            request = self._requests[name]
            request.is_binding, request.awaited = False, wanted[0].sample if wanted else None
            for guide in wanted:
                if guide.matcher and (lowered := guide.sample.spec.constraint):
                    size_bytes = loaded_bytes(lowered, guide.sample.spec.source)
                    loaded = self._loaded_for[guide.sample] = _Loaded((lowered.key, guide.matcher.lock_key), size_bytes)
                    request.loaded[loaded] += 1
            self._go_on(name)
        self._start_all(bound)

    def _start_all(self, bound: _Bound) -> None:
        for guide, opening in bound.items():
            if guide.sample.finish is None:  # Or it was aborted meanwhile.
                self._start(guide, opening)
