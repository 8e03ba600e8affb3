"""One sample of one prompt, from admission to its last reply."""

import time
from typing import Any, NamedTuple

from structgen.engine.inflight.fields import field_reports
from structgen.engine.inflight.logprobs import Spell, logprob_lists
from structgen.engine.inflight.output import Output
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.ipc.messages import Update
from structgen_grammars import GrammarCompiler


class Mark(NamedTuple):
    """How far an output had got at some moment."""

    tokens: int = 0
    chars: int = 0
    forced: int = 0


class Sample:
    """Has no prompt or output until its request is prepared, and may be aborted before that."""

    def __init__(self, index: int, rid: str, core_id: str) -> None:
        self.index = index
        self.rid = rid
        self.core_id = core_id
        self.prepared: PreparedPrompt | None = None
        self.output: Output | None = None
        self.embedding: list[float] | None = None
        self.finish_reason: dict[str, Any] | None = None
        self.verdict: dict[str, Any] = {}
        self.arrived_at = time.perf_counter()
        self.first_token_at: float | None = None
        self.finished_at = 0.0
        self.marked_tokens = 0  # Where the last stream event was cut.
        self.sent: Mark | None = None  # How much the reader has had.
        self._output_logprobs: dict[str, list[Any]] = {}
        self._input_logprobs: dict[str, list[Any]] = {}

    def add(self, update: Update) -> dict[str, Any] | None:
        """Take the core's news. Gives the finish reason, if this ends the output."""
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.embedding = update.embedding
        if self.output is None:
            return {"type": "stop"} if update.finish else None
        return self.output.add(update)

    def mark(self) -> Mark:
        """Where the output stands now."""
        output = self.output
        return Mark() if output is None else Mark(len(output.token_ids), len(output.text), output.forced_tokens)

    def judge(self, compiler: GrammarCompiler) -> None:
        """Check the finished text against its constraint, and report on its fields. Runs off the event loop."""
        prepared, output = self.prepared, self.output
        if prepared is None or output is None or prepared.lowered is None:
            return
        grammar = compiler.checker(prepared.lowered)
        self.verdict = {"valid": grammar.check(output.text, prepared.source), "steered": output.steered}
        if prepared.item.return_fields:
            constraint = prepared.lowered.constraint
            before, marker, _ = output.text.partition(constraint.after) if constraint.after else ("", "", "")
            self.verdict["fields"] = field_reports(
                output.text,
                output.field_tokens,
                is_json=constraint.kind == "json_schema",
                start=len(before) + len(marker),
                source_spans=grammar.source_spans(output.text, prepared.source),
            )

    def reply(self, upto: Mark | None, spell: Spell, *, delta: bool = False) -> dict[str, Any]:
        """The reply as of a mark, or the last one. A delta leaves out what earlier replies held."""
        mark = self.mark() if upto is None else upto
        since = self.sent if delta and self.sent else Mark()
        output = self.output
        meta = {
            **self._identity(),
            "finish_reason": self.finish_reason if upto is None else None,
            "completion_tokens": mark.tokens,
            "cached_tokens": output.cached_tokens if output else 0,
            "forced_tokens": mark.forced,
            **self._logprobs(mark, spell, delta),
        }
        if upto is None:
            meta["num_retractions"] = output.num_preemptions if output else 0
            meta.update(self.verdict, e2e_latency=self.finished_at - self.arrived_at)
        self.sent = mark
        return {
            "text": output.text[since.chars : mark.chars] if output else "",
            "output_ids": output.token_ids[since.tokens : mark.tokens] if output else [],
            "meta_info": meta,
        }

    def embedding_reply(self) -> dict[str, Any]:
        """The reply of /encode."""
        meta = {**self._identity(), "e2e_latency": self.finished_at - self.arrived_at}
        return {"embedding": self.embedding, "meta_info": meta}

    def _identity(self) -> dict[str, Any]:
        meta = {"id": self.rid, "prompt_tokens": len(self.prepared.prompt_ids) if self.prepared else 0}
        if self.prepared and self.prepared.dropped_tokens:
            meta["dropped_prompt_tokens"] = self.prepared.dropped_tokens
        return meta

    def _logprobs(self, mark: Mark, spell: Spell, delta: bool) -> dict[str, Any]:
        """Each triple is built once, however many cumulative replies repeat it."""
        options = self.prepared.item.logprobs if self.prepared else None
        if options is None or self.output is None:
            return {}
        if self.sent is None:
            self._input_logprobs = logprob_lists("input", self.output.prompt_logprobs, options, spell)
        entries = self.output.logprobs[self.sent.tokens if self.sent else 0 : mark.tokens]
        fresh = logprob_lists("output", entries, options, spell)
        if delta:
            return {**{key: [] if self.sent else value for key, value in self._input_logprobs.items()}, **fresh}
        self._output_logprobs = {key: self._output_logprobs.get(key, []) + value for key, value in fresh.items()}
        return {**self._input_logprobs, **self._output_logprobs}
