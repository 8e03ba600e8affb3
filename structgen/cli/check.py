"""`structgen check`: tests schemas with no model."""

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any

from structgen.cli.check_inputs import UnusableInputError, read_instances, read_schemas
from structgen.cli.check_text import describe, printable

_FAILED, _UNUSABLE = 1, 2
_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("schemas", nargs="+", metavar="SCHEMA", help="a JSON file, a folder of them, or module:Class")
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--valid", **files, help="instances that must be accepted: JSON files, JSON Lines files or folders")
    add("--invalid", **files, help="instances that must be rejected")
    add("--fuzz", type=_count, default=0, metavar="N", help="draw N random outputs under the mask and validate them")
    add("--seed", type=int, default=0, help="the seed of --fuzz (default: 0)")
    add("--whitespace", choices=["standard", "compact", "flexible"], help="as in a request")
    add("--key-order", choices=["schema", "any"], help="as in a request")
    add("--extra-keys", action=argparse.BooleanOptionalAction, help="as in a request")
    add("--grammar-backend", choices=["auto", "llguidance", "xgrammar", "outlines"], default="auto", help="as in serve")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print one JSON document instead of text")
    parser.epilog = "Exit status: 0 if every check passes, 1 if one fails, 2 if an argument or file cannot be used."


def run(args: argparse.Namespace) -> int:
    """Check each schema, and return the exit status."""
    try:
        instances = [
            (expected, *instance)
            for expected, names in (("valid", args.valid), ("invalid", args.invalid))
            for instance in read_instances(names)
        ]
        schemas = read_schemas(args.schemas, skip=args.valid + args.invalid)
        if instances and len(schemas) > 1:
            raise UnusableInputError(f"--valid and --invalid need one schema, and {len(schemas)} were named")
    except UnusableInputError as error:
        print(printable(f"structgen check: {error}"), file=sys.stderr)
        return _UNUSABLE
    results = []
    for name, text in schemas:
        results.append({"name": name, **_check(text, instances, args)})
        if not args.json:
            print(describe(results[-1]), flush=True)
    num_passed = sum(result["passed"] for result in results)
    if args.json:
        print(json.dumps({"version": _FORMAT_VERSION, "ok": num_passed == len(results), "schemas": results}, indent=2))
    elif len(results) > 1:
        print(f"{num_passed} of {len(results)} schemas passed")
    return 0 if num_passed == len(results) else _FAILED


def _check(schema_text: str, instances: list[tuple[str, str, int, str]], args: argparse.Namespace) -> dict[str, Any]:
    from structgen_grammars.check import check_schema, fuzz

    chosen = {name: getattr(args, name) for name in ("whitespace", "key_order", "extra_keys")}
    options = {name: value for name, value in chosen.items() if value is not None}
    report = check_schema(schema_text, backend=args.grammar_backend, **options)
    verdicts, fuzzed = [], None
    if report.grammar and instances:
        grammar = _loosest_grammar(schema_text, options, args.grammar_backend) or report.grammar
        verdicts = [_verdict(grammar, *instance) for instance in instances]
    if report.grammar and args.fuzz:
        drawn = fuzz(report.grammar, args.fuzz, args.seed)
        failures = [{"text": text, "cause": cause} for text, cause in drawn.failures]
        fuzzed = {"valid": drawn.valid, "unfinished": drawn.unfinished, "failures": failures}
    faults = [not report.ok, args.strict and report.warnings, fuzzed and fuzzed["failures"]]
    passed = not any(faults) and all(verdict["passed"] for verdict in verdicts)
    return {"passed": passed, **report.to_dict(), "instances": verdicts, "fuzz": fuzzed}


def _loosest_grammar(schema_text: str, options: dict[str, Any], backend: str) -> Any:
    """The grammar for --valid and --invalid: any key order and extra keys pass, unless a flag says otherwise."""
    from structgen_grammars import GrammarError
    from structgen_grammars.check.report import byte_compiler

    for key_order in ("any", "schema"):
        loosest: dict[str, Any] = {"whitespace": "flexible", "key_order": key_order, "extra_keys": True}
        with contextlib.suppress(GrammarError):
            return byte_compiler(backend).json_schema(schema_text, **loosest | options)
    return None


def _verdict(grammar: Any, expected: str, path: str, first_line: int, text: str) -> dict[str, Any]:
    from structgen_grammars import GrammarLimitError
    from structgen_grammars.check import find_rejection

    verdict = {"file": path, "line": first_line, "expected": expected, "rejection": None, "error": None}
    try:
        rejection = find_rejection(grammar, text)
    except GrammarLimitError as error:
        return verdict | {"passed": False, "error": str(error)}
    if rejection:
        before = text[rejection.offset - rejection.column + 1 : rejection.offset].lstrip()[-40:]
        after = text[rejection.offset : rejection.offset + 30].partition("\n")[0]
        place = {"line": first_line + rejection.line - 1, "before": before, "after": after}
        verdict["rejection"] = dataclasses.asdict(rejection) | place
    return verdict | {"passed": (rejection is None) == (expected == "valid")}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)
