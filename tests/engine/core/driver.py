"""Runs an EngineCore on a thread and gathers its updates, with no front end between."""

import itertools
import math
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from structgen.engine.config import EngineConfig
from structgen.engine.core.loop import EngineCore
from structgen.engine.ipc.messages import (
    FORCED,
    GUESSED,
    Call,
    CallResult,
    Finish,
    LogprobOptions,
    SampleSpec,
    Sampling,
    Shutdown,
    Submit,
)
from structgen.engine.ipc.packed_logprobs import PAIR, best_of, chosen_of

_ids = itertools.count()


def spec(prompt_ids, max_new_tokens=8, *, constraint=None, logprobs=None, confidence=False, cache_salt="", **sampling):
    sampling.setdefault("temperature", 0.0)
    return SampleSpec(
        str(next(_ids)),
        list(prompt_ids),
        Sampling(max_new_tokens, **sampling),
        constraint=constraint,
        logprobs=logprobs,
        confidence=confidence,
        cache_salt=cache_salt,
    )


@dataclass
class Position:
    token_id: int
    logprob: float | None
    top: list
    chosen: list

    @classmethod
    def unpack(cls, packed, options):
        logprob, token_id = PAIR.unpack_from(packed)
        lists = (list(PAIR.iter_unpack(part(packed, len(options.token_ids)))) for part in (best_of, chosen_of))
        return cls(token_id, None if math.isnan(logprob) else logprob, *lists)


@dataclass
class Outcome:
    options: LogprobOptions | None = None
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    confidence: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    num_forced: int = 0
    num_drafted: int = 0
    steered: bool = False
    forced_at: list = field(default_factory=list)
    num_updates: int = 0
    cached_tokens: int = 0
    num_preemptions: int = 0
    finish: Finish | None = None

    def add(self, update):
        assert self.finish is None, "an update came after the last one"
        assert len(update.origins) == len(update.token_ids)
        self.forced_at += [at for at, origin in enumerate(update.origins, len(self.tokens)) if origin == FORCED]
        self.tokens += update.token_ids
        self.num_updates += 1
        self.logprobs += [Position.unpack(packed, self.options) for packed in update.logprobs or []]
        self.confidence += update.confidence or []
        if update.prompt_logprobs:
            part = [Position.unpack(packed, self.options) for packed in update.prompt_logprobs]
            self.prompt_logprobs = (self.prompt_logprobs or []) + part
        self.num_forced += update.origins.count(FORCED)
        self.num_drafted += update.origins.count(GUESSED)
        self.steered |= update.steered
        self.cached_tokens, self.num_preemptions = update.cached_tokens, update.num_preemptions
        self.finish = update.finish


class Driver:
    def __init__(self, model_path, **settings):
        self._events = queue.SimpleQueue()
        self._outcomes = {}
        started = Future()
        self._thread = threading.Thread(target=self._serve, args=(EngineConfig(model_path, **settings), started))
        self._thread.start()
        self.core = started.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.send(Shutdown())
        self._thread.join()

    def submit(self, *specs):
        self._outcomes.update({spec.id: Outcome(spec.logprobs) for spec in specs})
        self.core.send(Submit(list(specs)))
        return [self._outcomes[spec.id] for spec in specs]

    def wait(self, condition):
        while not condition():
            self._take()

    def run(self, *specs):
        outcomes = self.submit(*specs)
        self.wait(lambda: all(outcome.finish for outcome in outcomes))
        return outcomes

    def one(self, *args, **kwargs):
        return self.run(spec(*args, **kwargs))[0]

    def call(self, action, function=None):
        self.core.send(Call("call", action, function))
        while not isinstance(event := self._take(), CallResult):
            pass
        if event.error:
            raise event.error
        return event.value

    def _take(self):
        event = self._events.get(timeout=120)
        if isinstance(event, BaseException):
            raise event
        if not isinstance(event, CallResult):
            self._outcomes[event.id].add(event)
        return event

    def _serve(self, config, started):
        try:
            core = EngineCore(config, lambda events: [self._events.put(event) for event in events])
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(core)
        try:
            core.run()
        except BaseException as error:
            self._events.put(error)
