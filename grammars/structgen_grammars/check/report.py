"""The verdict on one schema."""

import dataclasses
import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from structgen_grammars.backends.llguidance.branches import is_partial
from structgen_grammars.check.lint import SchemaWarning, lint
from structgen_grammars.check.outputs import find_example
from structgen_grammars.compiler import GrammarCompiler
from structgen_grammars.constraint import json_text
from structgen_grammars.errors import GrammarError
from structgen_grammars.grammar import Grammar
from structgen_grammars.vocabulary import Vocabulary


@dataclass(slots=True)
class SchemaReport:
    """`example` is the JSON text of an output that the schema admits. `grammar` is over a vocabulary of bytes."""

    errors: list[GrammarError] = field(default_factory=list)
    warnings: list[SchemaWarning] = field(default_factory=list)
    example: str | None = None
    grammar: Grammar | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """Whether every keyword is enforced."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data, with the example as a value."""
        return {
            "ok": self.ok,
            "errors": [error.to_dict() for error in self.errors],
            "warnings": [dataclasses.asdict(warning) for warning in self.warnings],
            "example": None if self.example is None else json.loads(self.example),
        }


def check_schema(
    schema: Any,
    *,
    whitespace: str = "standard",
    key_order: str = "schema",
    extra_keys: bool = False,
    backend: str = "auto",
) -> SchemaReport:
    """Compile a schema (JSON data, JSON text or a Pydantic class) as a request would, and report rather than raise."""
    report = SchemaReport()
    try:
        text = json_text(schema)
        report.warnings = lint(text)
        report.grammar = byte_compiler(backend).json_schema(
            text, whitespace=whitespace, key_order=key_order, extra_keys=extra_keys
        )
        report.example = find_example(report.grammar)
    except GrammarError as error:
        report.errors.append(error)
    if report.ok and report.example is None:
        message = "no example was found: the schema's values are very long, very rare, or do not exist"
        report.warnings.append(SchemaWarning("#", None, message))
    if report.grammar and report.grammar.backend == "llguidance" and is_partial(report.grammar.lowered.program):
        message = (
            "oneOf or not has too many overlapping cases: all that is written is valid, but some valid values never are"
        )
        report.warnings.append(SchemaWarning("#", None, message))
    return report


@cache
def byte_compiler(backend: str = "auto") -> GrammarCompiler:
    """A compiler whose tokens are single bytes, so that it needs no tokenizer."""
    return GrammarCompiler(Vocabulary.of_bytes(), backend=backend, cache_bytes=16 << 20)
