"""Compile hostile schemas, and bind a long source, and print the CPU time and peak memory of each.

python -m benchmarks.grammars.sizes --tokenizer FOLDER
"""

import argparse
import json
import random
import resource
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from structgen_grammars import GrammarCompiler, GrammarError

_INTEGER = {"type": "integer"}


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _schemas() -> Iterator[tuple[str, Any]]:
    yield "nesting 1,000 deep", '{"items": ' * 1000 + "{}" + "}" * 1000
    for size in (10_000, 100_000):
        yield f"{size:,} enum values", {"enum": [f"value {n}" for n in range(size)]}
    for size in (1_000, 10_000):
        yield f"{size:,} properties", {"properties": {f"key{n}": _INTEGER for n in range(size)}}
    for size in (500, 5_000):
        yield f"oneOf {size:,} tagged objects", {"oneOf": [_record(tag={"const": n}) for n in range(size)]}
    yield "maxItems of a million", {"type": "array", "items": _INTEGER, "maxItems": 10**6}
    unions = [{"oneOf": [_record(**{f"{key}{n}": _INTEGER}) for key in "abc"]} for n in range(25)]
    yield "allOf 25 oneOfs", {"allOf": unions}


def _report(name: str, started: float, outcome: str = "") -> None:
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{name:36}{time.thread_time() - started:7.3f} s{peak_mb:6} MB  {outcome}")


def _verbatim(compiler: GrammarCompiler) -> None:
    grammar, rng = compiler.json_schema({"type": "string", "x-verbatim": True}), random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(3_000)]
    mask = np.zeros(compiler.vocabulary.num_words, dtype=np.int32)
    for size in (2_000, 100_000):
        source = " ".join(rng.choices(words, k=size // 5))[:size]
        started = time.thread_time()
        matcher = grammar.matcher(source)
        _report(f"a source of {size:,} characters", started)
        started = time.thread_time()
        for token in compiler.vocabulary.encode(json.dumps(" ".join(source.split()[:10])).encode()):
            matcher.fill_mask(mask)
            matcher.accept(token)
        _report("  the masks of a ten-word quote", started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", required=True, help="a transformers tokenizer's name or folder")
    from transformers import AutoTokenizer

    compiler = GrammarCompiler(AutoTokenizer.from_pretrained(parser.parse_args().tokenizer), cache_bytes=0)
    compiler.warm_up()
    _report("before any schema", time.thread_time())
    for name, schema in _schemas():
        started = time.thread_time()
        try:
            compiler.json_schema(schema)
            _report(name, started, "compiled")
        except GrammarError as error:
            _report(name, started, error.cause)
    _verbatim(compiler)


if __name__ == "__main__":
    main()
