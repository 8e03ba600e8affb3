"""`structgen check`: tests schemas, regexes, grammars and tags with no model."""

import argparse
import json
import sys
from typing import Any

from structgen.cli.check_inputs import (
    FileInstance,
    UnusableInputError,
    read_constraint,
    read_constraints,
    read_instances,
)
from structgen.cli.check_text import describe, printable

_FAILED, _UNUSABLE = 1, 2
_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("schemas", nargs="*", metavar="SCHEMA", help="a JSON, .gbnf, .ebnf or .lark file, a folder, or module:Class")
    add("--regex", action="append", default=[], metavar="PATTERN", help="a regex, as in a request")
    add("--ebnf", action="append", default=[], metavar="FILE", help="a GBNF or Lark grammar, whatever the file's name")
    add("--structural-tag", action="append", default=[], metavar="FILE", help="a tag, though it has no `type`")
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--valid", **files, help="instances that must be accepted: files, JSON Lines files or folders")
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
    """Check each constraint, and return the exit status."""
    try:
        schemas = read_constraints(args.schemas, skip=args.valid + args.invalid)
        schemas += [(pattern, "regex", pattern) for pattern in args.regex]
        schemas += [read_constraint(name, kind) for kind in ("ebnf", "structural_tag") for name in getattr(args, kind)]
        if not schemas:
            raise UnusableInputError("name a schema, a grammar or a tag, or give --regex")
        if (args.valid or args.invalid) and len(schemas) > 1:
            raise UnusableInputError(f"--valid and --invalid need one schema, and {len(schemas)} were named")
        is_json = schemas[0][1] == "json_schema"
        instances = [*read_instances(args.valid, "valid", is_json), *read_instances(args.invalid, "invalid", is_json)]
    except UnusableInputError as error:
        print(printable(f"structgen check: {error}"), file=sys.stderr)
        return _UNUSABLE
    results = []
    for name, kind, text in schemas:
        results.append({"name": name, "kind": kind, **_check(kind, text, instances, args)})
        if not args.json:
            print(describe(results[-1]), flush=True)
    num_passed = sum(result["passed"] for result in results)
    if args.json:
        print(json.dumps({"version": _FORMAT_VERSION, "ok": num_passed == len(results), "schemas": results}, indent=2))
    elif len(results) > 1:
        print(f"{num_passed} of {len(results)} schemas passed")
    return 0 if num_passed == len(results) else _FAILED


def _check(kind: str, text: str, instances: list[FileInstance], args: argparse.Namespace) -> dict[str, Any]:
    from structgen_grammars import Constraint
    from structgen_grammars.check.trial import Instance, Trial, run_trial

    chosen = {name: getattr(args, name) for name in ("whitespace", "key_order", "extra_keys")}
    options = {name: value for name, value in chosen.items() if value is not None}
    trial = Trial(tuple(Instance(*one[1:]) for one in instances), args.fuzz, args.seed, frozenset(options))
    result = run_trial(Constraint(kind, text, **options), trial, args.grammar_backend)
    verdicts = [{"file": one.file, **verdict} for one, verdict in zip(instances, result["instances"], strict=False)]
    return result | {"passed": result["passed"] and not (args.strict and result["warnings"]), "instances": verdicts}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)
