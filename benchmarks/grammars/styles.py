"""Tries the styles of tool arguments on a file of cases, against jsonschema-rs and against xgrammar's matcher.

    python -m benchmarks.grammars.styles CASES --count 900

Each object schema takes the next style in turn. Tokens are single bytes, so no tokenizer is needed.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.grammars.cases import Case, read_cases
from benchmarks.grammars.walks import judge_for
from structgen_grammars import GrammarCompiler, GrammarError, Vocabulary
from structgen_grammars.schema.styles.reading import read_arguments
from structgen_grammars.schema.styles.spelling import spell_arguments
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.schema.validator import Validator

BEGIN, END = "<call>", "</call>"
WIDEST = {"whitespace": "flexible", "key_order": "any", "extra_keys": True}
SHARED_STYLES = [name for name, style in STYLES.items() if not style.python]  # With xgrammar
_END_TOKEN = 256


def call_tag(schema: Any, style: str) -> dict[str, Any]:
    content = {"type": "json_schema", "json_schema": schema, "style": style}
    return {"type": "structural_tag", "format": {"type": "tag", "begin": BEGIN, "content": content, "end": END}}


def spell(value: Any, name: str) -> str:
    """The value as a chat template would write it."""
    return spell_arguments(value, STYLES[name])


class Ours:
    """A matcher over bytes."""

    def __init__(self, grammar: Any) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher()

    def allowed(self) -> list[int]:
        self._matcher.fill_mask(mask := np.empty(self._matcher.num_words, dtype=np.int32))
        return self._grammar.vocabulary.tokens_in(mask)

    def take(self, data: bytes) -> bool:
        """All of the bytes or none."""
        for count, byte in enumerate(data):
            if not self._matcher.accept(byte):
                self._matcher.rollback(count)
                return False
        return True


class Theirs:
    """The same by xgrammar, which raises RuntimeError for what it refuses."""

    def __init__(self, compiled: Any) -> None:
        import xgrammar

        self._matcher, self._mask = xgrammar.GrammarMatcher(compiled), xgrammar.allocate_token_bitmask(1, 257)

    @staticmethod
    def compile(tag: dict[str, Any]) -> Any:
        import xgrammar

        tokens = xgrammar.TokenizerInfo([*(bytes([byte]) for byte in range(256)), b""], stop_token_ids=[_END_TOKEN])
        return xgrammar.GrammarCompiler(tokens, max_threads=1).compile_structural_tag(json.dumps(tag))

    def allowed(self) -> list[int]:
        self._matcher.fill_next_token_bitmask(self._mask)
        return np.flatnonzero(np.unpackbits(self._mask.numpy().view(np.uint8), bitorder="little")[:257]).tolist()

    def take(self, data: bytes) -> bool:
        return self._matcher.accept_string(data)


def admits(cursor: Ours | Theirs, text: str) -> bool:
    return cursor.take(text.encode()) and _END_TOKEN in cursor.allowed()


def walk(cursor: Ours | Theirs, style: str, rng: random.Random, max_steps: int = 3_000) -> str | None:
    """A random output, or None if it does not end in time. Where the choice is wide, it often tries to close."""
    text, terminator = b"", STYLES[style].terminator.encode()
    closing = b"')=" * STYLES[style].python + b'">:<]},'
    for _ in range(max_steps):
        options = cursor.allowed()
        if _END_TOKEN in options:
            return text.decode(errors="replace")
        assert options, f"dead end after {text!r}"
        if len(options) > 8 and rng.random() < 0.25:
            marks = [terminator] * (0 in options) + [bytes([byte]) for byte in closing]  # JSON has no raw NUL.
            closers = (more for more in marks if more[0] in options)
            if more := next(filter(cursor.take, closers), b""):
                text += more
                continue
        printed = [byte for byte in options if 32 < byte < 127]
        more = bytes([rng.choice(printed if printed and rng.random() < 0.9 else options)])
        assert cursor.take(more), f"{more!r} is in the mask after {text!r}, but is refused"
        text += more
    return None


def outcomes(case: Case, style: str, compiler: GrammarCompiler, walks: int) -> Iterator[tuple[str, Any]]:
    """What happened, each with the text or error that it happened to. Faults are in capitals."""
    tag, rng, judge = call_tag(case["schema"], style), random.Random(case["name"]), judge_for(case["schema"])
    try:
        usual, widest = compiler.structural_tag(tag), compiler.structural_tag(tag, **WIDEST)
    except GrammarError as error:
        yield f"refused ({error.keyword})", error
        return
    yield "compiled", None
    validator = Validator(json.dumps(case["schema"]))

    def is_valid(text: str) -> bool:
        try:
            value, end, _ = read_arguments(text, STYLES[style], validator, len(BEGIN))
        except ValueError:
            return False
        return text[end:].strip() == END and (judge is None or judge(json.dumps(value).encode()))

    def by_xgrammar(text: str) -> str:
        if admits(Theirs(theirs), text):
            return "accepted by xgrammar"
        value = read_arguments(text, STYLES[style], validator, len(BEGIN)).value
        as_json = Theirs(Theirs.compile(call_tag(case["schema"], "json")))
        is_of_style = admits(as_json, BEGIN + json.dumps(value, ensure_ascii=False) + END)
        return "rejected by xgrammar, " + ("but not as JSON" if is_of_style else "as JSON too")

    for test in case["tests"]:
        if isinstance(test["data"], dict):
            text = BEGIN + spell(test["data"], style) + END
            if admits(Ours(widest), text):
                yield "instance accepted" if is_valid(text) else "INVALID INSTANCE ACCEPTED", text
            else:
                yield "valid instance rejected" if test["valid"] else "invalid instance rejected", text
    try:
        theirs = Theirs.compile(tag)
    except RuntimeError as error:
        theirs = None
        yield "refused by xgrammar", error
    for _ in range(walks):
        if (text := walk(Ours(usual), style, rng)) is None:
            yield "our walk unfinished", None
        else:
            yield "our walk valid" if is_valid(text) and usual.check(text) else "OUR WALK INVALID", text
            if theirs:
                yield f"our walk {by_xgrammar(text)}", text
        if theirs and (text := walk(Theirs(theirs), style, rng)):
            verdict = "accepted" if admits(Ours(widest), text) else "rejected"
            yield f"their {'valid' if is_valid(text) else 'invalid'} walk {verdict}", text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases")
    parser.add_argument("--count", type=int, default=900)
    parser.add_argument("--walks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=argparse.FileType("w"), help="a file for each outcome with its text")
    args = parser.parse_args()
    cases = [c for c in read_cases(args.cases) if isinstance(c["schema"], dict) and c["schema"].get("type") == "object"]
    compiler, names = GrammarCompiler(Vocabulary.of_bytes()), SHARED_STYLES
    counts: Counter[str] = Counter()
    for index, case in enumerate(random.Random(args.seed).sample(cases, min(args.count, len(cases)))):
        style = names[index % len(names)]
        found: list[tuple[str, Any]] = []
        try:
            found += outcomes(case, style, compiler, args.walks)
        except (GrammarError, AssertionError) as error:
            found.append(("ERROR OR DEAD END", error))
        for outcome, detail in found:
            counts[outcome] += 1
            if args.log:
                print(json.dumps([outcome, style, case["name"], str(detail)]), file=args.log, flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{count:6} {outcome}")


if __name__ == "__main__":
    main()
