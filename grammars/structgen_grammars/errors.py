"""Why a constraint was refused, or why matching against it could not go on."""

from __future__ import annotations

from typing import Any


class GrammarError(ValueError):
    """A constraint cannot be used. Raised as it is for a faulty regex, EBNF grammar, choice or tag.

    `cause` says what is wrong and `hint` what to do about it. Where the constraint is JSON, `pointer` is the
    place ("#/properties/tag/pattern") and `keyword` the schema keyword at fault.
    """

    def __init__(
        self, cause: str, pointer: str | None = None, keyword: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(cause, pointer, keyword, hint)  # Pickling rebuilds the error from these arguments.
        self.cause = cause
        self.pointer = pointer
        self.keyword = keyword
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.pointer}: {self.cause}" if self.pointer else self.cause
        return f"{text.removesuffix('.')}. {self.hint}" if self.hint else text

    def inside(self, pointer: str) -> GrammarError:
        """The same error for a constraint that sits at `pointer` of a larger document."""
        return type(self)(self.cause, pointer + (self.pointer or "").removeprefix("#"), self.keyword, self.hint)

    def to_dict(self) -> dict[str, Any]:
        """The error as JSON data."""
        return {
            "type": type(self).__name__,
            "message": str(self),
            "pointer": self.pointer,
            "keyword": self.keyword,
            "cause": self.cause,
            "hint": self.hint,
        }


class InvalidSchemaError(GrammarError):
    """The schema is not a valid JSON Schema."""


class UnsupportedSchemaError(GrammarError):
    """The constraint is valid, but a part of it cannot be enforced."""


class UnsatisfiableSchemaError(GrammarError):
    """No text satisfies the constraint."""


class GrammarLimitError(GrammarError):
    """Compiling or matching ran out of a named budget."""
