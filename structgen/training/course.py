"""Which lessons each training step takes. A step's lessons follow from the seed and its number, so a run can resume."""

from __future__ import annotations

import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from structgen.training.lessons import Lesson, Teacher
from structgen.training.passages import Passage
from structgen.training.variants import Variants
from structgen_grammars import GrammarError

_WANTED_TOKENS = 100_000  # In all passes together, where the bounds below allow.
_LEAST_EPOCHS, _MOST_EPOCHS = 2, 12
_STEP_TOKENS, _STEP_PASSAGES = 500, 4  # A step is this small, so that few labels still give many steps.
_MOST_STEPS = 2000  # With more labels than that takes, steps grow instead.
_SORTED_STEPS = 8  # So many steps share their passages out by length, which saves padding.


@dataclass(frozen=True)
class _Turn:
    """One passage in one epoch."""

    index: int
    variant_seed: int | None


class Course:
    """All the steps of a run."""

    def __init__(
        self, passages: list[Passage], teacher: Teacher, epochs: int | None, seed: int, context: int = sys.maxsize
    ) -> None:
        self._teacher = teacher
        self._context = context
        self.cut_short = 0  # How many passages' answers end beyond the context.
        self._passages: list[Passage] = []
        self._lengths: list[int] = []
        self.longest_answer = self.most_choices = 0
        for passage in passages:
            # A chunk may offer nothing for a value that the schema needs, and then extraction fails on it too.
            with suppress(GrammarError):
                self._add(passage, teacher.lesson(passage))
        self._variants = Variants(self._passages, teacher.spelling)
        tokens = max(1, sum(self._lengths))
        self.epochs = epochs or min(max(round(_WANTED_TOKENS / tokens), _LEAST_EPOCHS), _MOST_EPOCHS)
        count, chance = len(self._passages), random.Random(seed)
        size = max(1, min(_STEP_PASSAGES, round(_STEP_TOKENS * count / tokens)), count * self.epochs // _MOST_STEPS)
        self._steps = [step for epoch in range(self.epochs) for step in self._epoch(epoch, size, chance)]
        self.longest = max(self._lengths, default=0)
        sizes = (sum(self._lengths[turn.index] for turn in step) for step in self._steps)
        self.tokens_before = [0, *accumulate(sizes)]  # For each step, and for the end.

    def __len__(self) -> int:
        return len(self._steps)

    def lessons(self, step: int) -> list[Lesson]:
        """Made when they are needed, since the masks of many labels would not fit the memory."""
        return [self._lesson(turn) for turn in self._steps[step]]

    def _add(self, passage: Passage, lesson: Lesson) -> None:
        self.cut_short += len(lesson.tokens) > self._context
        if (lesson := lesson.within(self._context)).choices:
            self._passages.append(passage)
            self._lengths.append(len(lesson.tokens))
            self.longest_answer = max(self.longest_answer, lesson.answer_tokens)
            self.most_choices = max(self.most_choices, len(lesson.choices))

    def _epoch(self, epoch: int, size: int, chance: random.Random) -> list[list[_Turn]]:
        """Each passage comes as it is and as a variant by turns."""
        order = chance.sample(range(len(self._passages)), len(self._passages))
        steps = []
        for start in range(0, len(order), size * _SORTED_STEPS):
            group = sorted(order[start : start + size * _SORTED_STEPS], key=self._lengths.__getitem__)
            turns = [_Turn(i, chance.getrandbits(64) if epoch and (i + epoch) % 2 else None) for i in group]
            steps += [turns[first : first + size] for first in range(0, len(turns), size)]
        return chance.sample(steps, len(steps))

    def _lesson(self, turn: _Turn) -> Lesson:
        passage = self._passages[turn.index]
        if turn.variant_seed is not None:
            with suppress(GrammarError):
                lesson = self._teacher.lesson(self._variants.of(passage, random.Random(turn.variant_seed)))
                if lesson.choices and len(lesson.tokens) <= self.longest:  # The memory was reckoned for no more.
                    return lesson
        return self._teacher.lesson(passage).within(self._context)
