"""All that `structgen check` and `/check` do with one constraint."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from structgen_grammars.check.instances import find_rejection
from structgen_grammars.check.outputs import fuzz
from structgen_grammars.check.report import byte_compiler, check_constraint
from structgen_grammars.compiler import GrammarCompiler
from structgen_grammars.constraint import Constraint
from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.grammar import Grammar

_LOOSEST: dict[str, Any] = {"whitespace": "flexible", "key_order": "any", "extra_keys": True}


@dataclass(frozen=True, slots=True)
class Instance:
    """A text that should be "valid" or "invalid". One from a file may end in a line break that is no part of it."""

    expected: str
    text: str
    first_line: int = 1
    is_file: bool = False


@dataclass(frozen=True, slots=True)
class Trial:
    """`stated` names the options about JSON that the user gave. Instances are tried with the loosest of the others."""

    instances: tuple[Instance, ...] = ()
    num_outputs: int = 0
    seed: int = 0
    stated: frozenset[str] = frozenset()


def run_trial(constraint: Constraint, trial: Trial, backend: str, own: GrammarCompiler | None = None) -> dict[str, Any]:
    """The report, with `passed`, `instances` and `fuzz`. `own` is as for `check_constraint`."""
    report = check_constraint(constraint, backend, own)
    verdicts, fuzzed = [], None
    if report.ok and not report.grammar and (trial.instances or trial.num_outputs):
        report.errors.append(GrammarError("instances and fuzzing work on text, and this constraint names tokens"))
    if report.grammar and trial.instances:
        grammar = _loosest_grammar(constraint, trial.stated, backend) or report.grammar
        verdicts = [_verdict(grammar, instance) for instance in trial.instances]
    if report.grammar and trial.num_outputs:
        drawn = fuzz(report.grammar, trial.num_outputs, trial.seed)
        failures = [{"text": text, "cause": cause} for text, cause in drawn.failures]
        fuzzed = {"valid": drawn.valid, "unfinished": drawn.unfinished, "failures": failures}
    passed = report.ok and not (fuzzed and fuzzed["failures"]) and all(verdict["passed"] for verdict in verdicts)
    return {"passed": passed, **report.to_dict(), "instances": verdicts, "fuzz": fuzzed}


def _loosest_grammar(constraint: Constraint, stated: frozenset[str], backend: str) -> Grammar | None:
    if constraint.kind in ("json_schema", "structural_tag"):
        for key_order in ("any", "schema"):
            options: dict[str, Any] = _LOOSEST | {"key_order": key_order}
            loose = {name: value for name, value in options.items() if name not in stated}
            with contextlib.suppress(GrammarError):
                return byte_compiler(backend).compile(dataclasses.replace(constraint, **loose))
    return None


def _verdict(grammar: Grammar, instance: Instance) -> dict[str, Any]:
    text = instance.text
    verdict = {"line": instance.first_line, "expected": instance.expected, "rejection": None, "error": None}
    try:
        rejection = find_rejection(grammar, text)
        if rejection and instance.is_file and text.endswith("\n") and rejection.offset >= len(text.rstrip("\r\n")):
            rejection = find_rejection(grammar, text := text[:-1].removesuffix("\r"))
    except GrammarLimitError as error:
        return verdict | {"passed": False, "error": str(error)}
    if rejection:
        before = text[rejection.offset - rejection.column + 1 : rejection.offset].lstrip()[-40:]
        after = text[rejection.offset : rejection.offset + 30].partition("\n")[0]
        place = {"line": instance.first_line + rejection.line - 1, "before": before, "after": after}
        verdict["rejection"] = dataclasses.asdict(rejection) | place
    return verdict | {"passed": (rejection is None) == (instance.expected == "valid")}
