"""The verdict on one constraint."""

import dataclasses
import json
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from structgen_grammars.backends.llguidance.branches import is_partial
from structgen_grammars.backends.select import schemas_in, whole_expression
from structgen_grammars.check.lint import SchemaWarning, lint
from structgen_grammars.check.outputs import find_example, find_text
from structgen_grammars.compiler import GrammarCompiler
from structgen_grammars.constraint import Constraint, json_text
from structgen_grammars.errors import GrammarError
from structgen_grammars.grammar import Grammar
from structgen_grammars.regex.tree import walk
from structgen_grammars.syntax.nodes import Json, Token
from structgen_grammars.vocabulary import Vocabulary


@dataclass(slots=True)
class SchemaReport:
    """`example` is the text of an output that the constraint admits. `grammar` is over a vocabulary of bytes."""

    errors: list[GrammarError] = field(default_factory=list)
    warnings: list[SchemaWarning] = field(default_factory=list)
    example: str | None = None
    grammar: Grammar | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """Whether every keyword is enforced."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data, with a schema's example as a value."""
        is_json = self.example and self.grammar and self.grammar.lowered.constraint.kind == "json_schema"
        return {
            "ok": self.ok,
            "errors": [error.to_dict() for error in self.errors],
            "warnings": [dataclasses.asdict(warning) for warning in self.warnings],
            "example": json.loads(self.example or "") if is_json else self.example,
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
    try:
        constraint = Constraint("json_schema", json_text(schema), whitespace, key_order, extra_keys)
    except GrammarError as error:
        return SchemaReport([error])
    return check_constraint(constraint, backend)


def check_constraint(constraint: Constraint, backend: str = "auto", own: GrammarCompiler | None = None) -> SchemaReport:
    """As `check_schema`, for any kind. One that names tokens is only compiled, by `own`, which has their vocabulary."""
    report = SchemaReport()
    try:
        if constraint.kind == "json_schema":
            report.warnings = lint(constraint.text)
            report.grammar = byte_compiler(backend).compile(constraint)
            report.example = find_example(report.grammar)
        else:
            _check_expression(report, constraint, backend, own)
    except GrammarError as error:
        report.errors.append(error)
    if report.grammar and report.ok and report.example is None:
        texts = "schema's values" if constraint.kind == "json_schema" else "constraint's texts"
        message = f"no example was found: the {texts} are very long, very rare, or do not exist"
        report.warnings.append(SchemaWarning("#", None, message))
    if report.grammar and report.grammar.backend == "llguidance" and is_partial(report.grammar.lowered.program):
        message = (
            "oneOf, not, multipleOf or a pattern has too many cases: "
            "all that is written is valid, but some valid values never are"
        )
        report.warnings.append(SchemaWarning("#", None, message))
    return report


def _check_expression(report: SchemaReport, constraint: Constraint, backend: str, own: GrammarCompiler | None) -> None:
    root = whole_expression(constraint)
    for node in schemas_in(root).values():
        report.warnings += (replace(one, pointer=node.pointer + one.pointer[1:]) for one in lint(node.schema_text))
    if any(isinstance(node, Token) for node in walk(root)):
        if own is None:
            raise GrammarError("it names tokens, which only a model's vocabulary has", hint="Use a server's /check.")
        own.lower(constraint)
        return

    @cache
    def value_of(node: Json) -> str:
        return (
            find_example(byte_compiler().compile(replace(constraint, kind="json_schema", text=node.schema_text))) or ""
        )

    report.grammar = byte_compiler(backend).compile(constraint)
    report.example = find_text(report.grammar, root, value_of)


@cache
def byte_compiler(backend: str = "auto") -> GrammarCompiler:
    """A compiler whose tokens are single bytes, so that it needs no tokenizer."""
    return GrammarCompiler(Vocabulary.of_bytes(), backend=backend, cache_bytes=16 << 20)
