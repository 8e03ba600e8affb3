"""Gets a mask and a draw for each of a step's checkpoints, and follows each draft as far as it proves right."""

import time
from collections.abc import Iterator, Mapping

from structgen.engine.core.drafts.draft import Draft
from structgen.engine.core.masks.builder import Built
from structgen.engine.core.masks.guide import Guide
from structgen.engine.core.masks.table import NO_MASK
from structgen.engine.core.sample import CoreSample, Draw, Outcomes, Settled
from structgen.engine.core.sampling.sampler import DrawBatch, DrawRow, Draws, Sampler
from structgen.engine.core.schedule.plan import Plan
from structgen.engine.ipc.messages import GUESSED


class DraftCheck:
    """A draw is used only if its sample's tokens are exactly those that went through the model before its row.

    Most samples skip to their last such checkpoint, and go on with its fork. One whose draws depend on its output, or
    must be vetted by a budget, goes a turn at a time, each committed as a plain step is.
    """

    def __init__(self, plan: Plan, guides: Mapping[CoreSample, Guide], sampler: Sampler, first_mask_row: int) -> None:
        self.rows: list[DrawRow] = []
        self.masks: dict[int, bytes] = {}  # By row of the mask table.
        self._drafts: Mapping[CoreSample, Draft] = plan.drafts
        self._guides = guides
        self._sampler = sampler
        self._batches: list[DrawBatch] = []
        self._draws: Draws = {}
        self._open: dict[CoreSample, list[DrawRow]] = {}  # A row for each checkpoint.
        self._unmasked: dict[Guide, DrawRow] = {}
        self._first_mask_row = first_mask_row
        self._mask_rows: dict[int, int] = {}  # By the id of a known mask, or of the fork that is to give one.
        for sample, indices in plan.checked_rows().items():
            self._open[sample] = rows = list(self._make_rows(sample, indices))
            self.rows += rows
        self.forks = list(self._unmasked)  # Those whose masks must be built.
        self.in_turns = any(map(_depends_on_output, self._open))

    def take_masks(self, built: Built) -> list[DrawRow]:
        """Gives the rows that can now be drawn. A draft ends before a checkpoint that has got no mask."""
        for fork, row in self._unmasked.items():
            if isinstance(mask := built.get(fork), bytes):
                self.masks[row.mask_row] = mask
            else:  # While a thread is still at work on a fork, the loop might have to wait for its lock.
                rows = self._open[row.sample]
                rows[:] = [other for other in rows if mask is not None and other.position < row.position]
        return [row for sample, rows in self._open.items() if not _depends_on_output(sample) for row in rows]

    def take_draws(self, batches: list[DrawBatch], draws: Draws) -> None:
        """The step's batches, and what was drawn from them. The draws at checkpoints are taken out of `draws`."""
        self._batches, self._draws = batches, {row: draws.pop(row) for row in self.rows if row in draws}

    def skip_ahead(self) -> Outcomes:
        """Give the samples that need no turns their right guesses. The draw after those is still to be committed."""
        outcomes: Outcomes = {}
        for sample, rows in list(self._open.items()):
            draft, guide = self._drafts[sample], self._guides[sample]
            if not rows or guide.budget or _depends_on_output(sample):
                continue
            tokens, at = draft.tokens, 0
            for row, offset, matcher in zip(rows, draft.offsets, draft.matchers, strict=False):
                if offset > at:
                    sample.append_settled(Settled(tokens[at:offset]))
                draft.num_reached += 1
                draw = self._draws[row]
                if row is rows[-1] or not isinstance(draw, Draw) or draw.token != tokens[offset]:
                    guide.adopt(matcher)
                    outcomes[sample] = self._outcome(row)
                    break
                sample.append_drawn(draw._replace(origin=GUESSED))
                at = offset + 1
            del self._open[sample]
        return outcomes

    def next_turn(self, deadline: float) -> Outcomes:
        """What comes next for each sample that is still on its draft. Commit it before asking again.

        After the deadline only those go on that have got no draw yet.
        """
        is_late = time.perf_counter() > deadline
        outcomes: Outcomes = {}
        due: list[DrawRow] = []
        for sample, rows in list(self._open.items()):
            draft = self._drafts[sample]
            written, is_over = sample.tokens[draft.start :], draft.num_reached == len(rows)
            if sample.finish or is_over or (draft.num_reached and is_late) or written != draft.tokens[: len(written)]:
                del self._open[sample]
            elif (guide := self._guides[sample]).owed_token is not None:
                outcomes[sample] = guide.catch_up()
            elif (row := rows[draft.num_reached]).position == sample.num_output:
                due.append(row)
                draft.num_reached += 1
            else:
                del self._open[sample]
        if undrawn := {row for row in due if row not in self._draws}:
            self._draws |= self._sampler.draw_late(self._batches, undrawn)
        for row in due:
            outcomes[row.sample] = self._vet(row.sample, self._outcome(row))
        return outcomes

    def _make_rows(self, sample: CoreSample, indices: list[int]) -> Iterator[DrawRow]:
        draft, mask_rows, is_plain = self._drafts[sample], self._mask_rows, not sample.has_own_endings
        first = draft.start - sample.num_prompt
        for offset, matcher, index in zip(draft.offsets, draft.matchers, indices, strict=True):
            row = DrawRow(sample, index, first + offset, NO_MASK)
            if matcher and is_plain and (mask := matcher.known_mask()):
                row.mask_row = mask_rows.setdefault(id(mask), self._first_mask_row + len(mask_rows))
                self.masks[row.mask_row] = mask
            elif matcher or row.position < sample.sampling.min_new_tokens:
                fork = self._guides[sample].fork(matcher, offset)
                row.mask_row = mask_rows.setdefault(id(fork), self._first_mask_row + len(mask_rows))
                self._unmasked[fork] = row
            yield row

    def _outcome(self, row: DrawRow) -> Draw | Settled:
        sample, draw = row.sample, self._draws[row]
        sample.num_computed = len(sample.tokens)
        if row.mask_row != NO_MASK:
            self._guides[sample].note_mask(self.masks[row.mask_row])
        return draw if isinstance(draw, Draw) else Settled((), draw)

    def _vet(self, sample: CoreSample, outcome: Draw | Settled) -> Draw | Settled:
        if not isinstance(outcome, Draw):
            return outcome
        draft = self._drafts[sample]
        has_guess = draft.num_reached < len(self._open[sample])
        if has_guess and outcome.token == draft.tokens[len(sample.tokens) - draft.start]:
            outcome = outcome._replace(origin=GUESSED)
        if (vetted := self._guides[sample].vet(outcome)) is None:  # A plain step will repeat the draw.
            del self._open[sample]
            return Settled()
        return vetted


def _depends_on_output(sample: CoreSample) -> bool:
    """Whether a row of it can only be drawn once it has all the tokens before that."""
    return sample.is_penalised or sample.sampling.processor is not None
