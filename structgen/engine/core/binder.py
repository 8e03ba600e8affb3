"""Gives each constrained sample its matcher, on threads, since loading a grammar or a source can take long."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.sample import CoreSample, Settled
from structgen.host.priority import lower_thread_priority
from structgen_grammars import GrammarCompiler, Matcher
from structgen_grammars.matching.memo.matcher import MaskMemo

SLICE_S = 0.05  # Of CPU time.


class Binder:
    """Binds a batch for one slice of time. The rest of it waits until the first of that slice has a slot, or ends.

    So a large batch of costly matchers neither keeps the threads from other requests nor holds memory for them all.
    `start` gets each guide and its opening forced text, on the loop, which `post` reaches.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        jumps_forward: bool,
        post: Callable[[Callable[[], None]], None],
        start: Callable[[Guide, Settled], None],
    ) -> None:
        self._compiler = compiler
        self._jumps_forward = jumps_forward
        self._post = post
        self._start = start
        self._memo = MaskMemo(compiler.vocabulary)
        self._threads = ThreadPoolExecutor(2, "structgen-bind", lower_thread_priority)
        self._rest_after: dict[CoreSample, list[CoreSample]] = {}

    def bind(self, samples: list[CoreSample]) -> None:
        """Start on a batch. Any thread may call this."""
        if samples:
            with suppress(RuntimeError):  # The core has shut down.
                self._threads.submit(self._bind_slice, samples)

    def go_on_after(self, samples: Iterable[CoreSample]) -> None:
        """These samples have got a slot or ended."""
        for sample in samples:
            self.bind(self._rest_after.pop(sample, []))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _bind_slice(self, samples: list[CoreSample]) -> None:
        bound: dict[Guide, Settled] = {}
        deadline = time.thread_time() + SLICE_S
        left = (sample for sample in samples if sample.finish is None)
        for sample in left:
            try:
                guide = Guide(sample, self._new_matcher(sample), self._compiler.vocabulary, self._jumps_forward)
                bound[guide] = guide.catch_up()
            except BaseException as error:
                guide = Guide(sample)
                bound[guide] = guide.failure(error)
            if time.thread_time() > deadline:
                break
        self._post(partial(self._hand_over, bound, list(left)))

    def _new_matcher(self, sample: CoreSample) -> Matcher:
        spec = sample.spec
        assert spec.constraint is not None
        grammar = self._compiler.bind(spec.constraint)
        if spec.finish_within_budget:
            return grammar.budget_matcher(spec.sampling.max_new_tokens, spec.source)
        return self._memo.wrap(spec.constraint, grammar.matcher(source=spec.source))

    def _hand_over(self, bound: dict[Guide, Settled], rest: list[CoreSample]) -> None:
        wanted = [guide for guide in bound if guide.sample.finish is None]  # The others were aborted meanwhile.
        if wanted:
            self._rest_after[wanted[0].sample] = rest
        else:
            self.bind(rest)
        for guide in wanted:
            self._start(guide, bound[guide])
