"""One sample of one prompt, from admission to its last reply."""

import time
from array import array
from typing import Any, NamedTuple

from structgen.engine.inflight.fields import field_reports
from structgen.engine.inflight.logprobs import Spell, logprob_lists
from structgen.engine.inflight.output import Output
from structgen.engine.inflight.parting import Parting
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.ipc.messages import Update
from structgen.engine.verdict.finding import Finding, Question
from structgen_grammars import Lowered


class Mark(NamedTuple):
    """How far an output had got at some moment."""

    tokens: int = 0
    pieces: int = 0  # Of its text
    forced: int = 0
    thought_pieces: int = 0


class Sample:
    """Has no prompt or output until its request is prepared, and may be aborted before that."""

    def __init__(self, index: int, rid: str, core_id: str) -> None:
        self.index = index
        self.rid = rid
        self.core_id = core_id
        self.prepared: PreparedPrompt | None = None
        self.output: Output | None = None
        self.embedding: array[float] | None = None
        self.finish_reason: dict[str, Any] | None = None
        self.verdict: dict[str, Any] = {}
        self.arrived_at = time.perf_counter()
        self.first_token_at: float | None = None
        self.finished_at = 0.0
        self.marked_tokens = 0  # Where the last stream event was cut.
        self.sent: Mark | None = None  # How much the reader has had.
        self._source_spans: dict[str, tuple[int, int]] | None = None

    def add(self, update: Update) -> dict[str, Any] | None:
        """Take the core's news. Gives the finish reason, if this ends the output."""
        if self.first_token_at is None and (update.token_ids or update.finish):
            self.first_token_at = time.perf_counter()
        self.embedding = update.embedding
        if self.output is None:
            return {"type": "stop"} if update.finish else None
        return self.output.add(update)

    def mark(self) -> Mark:
        """Where the output stands now."""
        output = self.output
        if output is None:
            return Mark()
        return Mark(len(output.token_ids), len(output.pieces), output.forced_tokens, len(output.thought_pieces))

    @property
    def is_judged(self) -> bool:
        """Whether it has a constraint. What follows, up to `report_fields`, is for those that have."""
        return self.prepared is not None and self.prepared.lowered is not None

    @property
    def lowered(self) -> Lowered:
        assert self.prepared is not None and self.prepared.lowered is not None
        return self.prepared.lowered

    @property
    def text(self) -> str:
        return self.output.text if self.output else ""

    @property
    def source(self) -> str | None:
        return self.prepared.source if self.prepared else None

    @property
    def wants_fields(self) -> bool:
        return self.prepared is not None and self.prepared.item.return_fields

    def question(self) -> Question:
        """What the validator is asked about a JSON output."""
        constraint = self.lowered.constraint
        text = self.text.partition(constraint.after)[2] if constraint.after else self.text
        return Question(constraint.text, text, self.source, self.wants_fields)

    def settle(self, finding: Finding) -> None:
        """Take the final check's finding. Where that is undecided, the masks' word stands."""
        is_proved, steered = (self.output.is_proved, self.output.steered) if self.output else (False, False)
        self.verdict = {"valid": is_proved if finding.valid is None else finding.valid, "steered": steered}
        self._source_spans = finding.source_spans

    def report_fields(self) -> None:
        """Add `fields` to the verdict. A long text's take too long for the event loop."""
        text, constraint = self.text, self.lowered.constraint
        before, marker, _ = text.partition(constraint.after) if constraint.after else ("", "", "")
        self.verdict["fields"] = field_reports(
            text,
            self.output.field_tokens if self.output else [],
            is_json=constraint.kind == "json_schema",
            start=len(before) + len(marker),
            source_spans=self._source_spans,
        )

    def num_values(self, mark: Mark) -> int:
        """About how many values the cumulative reply as of a mark holds."""
        options = self.prepared.item.logprobs if self.prepared else None
        if options is None or self.output is None:
            return mark.tokens
        positions = mark.tokens + len(self.output.prompt_logprobs)
        return mark.tokens + 3 * positions * (1 + options.top + len(options.token_ids))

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
            **self._logprobs(since, mark, spell, with_prompt=not (delta and self.sent)),
        }
        if output and output.thought:
            meta["reasoning_tokens"] = min(mark.tokens, output.thought.num_tokens)
        if upto is None:
            meta["drafted_tokens"] = output.drafted_tokens if output else 0
            meta["num_retractions"] = output.num_preemptions if output else 0
            meta.update(self.verdict, e2e_latency=self.finished_at - self.arrived_at)
        self.sent = mark
        reply = {
            "text": "".join(output.pieces[since.pieces : mark.pieces]) if output else "",
            "output_ids": output.token_ids[since.tokens : mark.tokens] if output else [],
            "meta_info": meta,
        }
        if output and isinstance(output.thought, Parting):
            reply["reasoning_content"] = "".join(output.thought_pieces[since.thought_pieces : mark.thought_pieces])
        return reply

    def embedding_reply(self) -> dict[str, Any]:
        """The reply of /encode."""
        meta = {**self._identity(), "e2e_latency": self.finished_at - self.arrived_at}
        return {"embedding": self.embedding, "meta_info": meta}

    def _identity(self) -> dict[str, Any]:
        meta = {"id": self.rid, "prompt_tokens": len(self.prepared.prompt_ids) if self.prepared else 0}
        if self.prepared and self.prepared.dropped_tokens:
            meta["dropped_prompt_tokens"] = self.prepared.dropped_tokens
        return meta

    def _logprobs(self, since: Mark, mark: Mark, spell: Spell, *, with_prompt: bool) -> dict[str, Any]:
        options = self.prepared.item.logprobs if self.prepared else None
        if options is None or self.output is None:
            return {}
        return {
            **logprob_lists("input", self.output.prompt_logprobs if with_prompt else [], options, spell),
            **logprob_lists("output", self.output.logprobs[since.tokens : mark.tokens], options, spell),
        }
