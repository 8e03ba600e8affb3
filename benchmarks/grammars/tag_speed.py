"""CPU time for each token of a tag's output, beside xgrammar's in the same run.

    python -m benchmarks.grammars.tag_speed

A token's time is that of its mask and of accepting it. Our masks are kept, so the first output is shown apart.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import xgrammar
from transformers import AutoTokenizer

from structgen_grammars import GrammarCompiler

_PROSE = "The quick brown fox, aged nine, jumps over one lazy dog. " * 3
_FIELDS = {"name": {"type": "string"}, "n": {"type": "integer"}, "tags": {"type": "array", "items": {"type": "string"}}}
_VALUE = {"type": "json_schema", "json_schema": {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}}
_JSON = json.dumps({"name": _PROSE, "n": 1234, "tags": ["alpha", "beta gamma"]})


def _tag(begin: Any, content: Any, end: Any) -> dict[str, Any]:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _then_value(first: dict[str, Any]) -> dict[str, Any]:
    return {"type": "sequence", "elements": [first, _VALUE]}


_CALL = _tag({"type": "token", "token": "<call>"}, _VALUE, {"type": "token", "token": "</call>"})
CASES = {
    "tool call": (
        {"type": "triggered_tags", "triggers": ["<call>"], "tags": [_tag("<call>", _VALUE, "</call>")]},
        f"{_PROSE}<call>{_JSON}</call>",
    ),
    "tool call by tokens": (
        {"type": "token_triggered_tags", "trigger_tokens": ["<call>"], "tags": [_CALL]},
        f"{_PROSE}<call>{_JSON}</call>",
    ),
    "any_text, then JSON": (_then_value({"type": "any_text"}), _PROSE + _JSON),
    ".{1,200} in a tag, then JSON": (
        _then_value(_tag("<why>", {"type": "regex", "pattern": ".{1,200}"}, "</why>")),
        f"<why>{_PROSE}</why>{_JSON}",
    ),
}


def _mean_ms(fill: Callable[[Any], Any], accept: Callable[[int], bool], tokens: list[int], mask: Any) -> float:
    start = time.process_time()
    for token in tokens:
        fill(mask)
        if not accept(token):
            raise RuntimeError(f"the token {token} was refused")
    return (time.process_time() - start) * 1000 / len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().tokenizer)
    tokenizer.add_tokens(["<call>", "</call>"])
    ours = GrammarCompiler(tokenizer)
    ours.warm_up()
    vocabulary = ours.vocabulary
    info = xgrammar.TokenizerInfo(vocabulary.text_bytes, stop_token_ids=list(vocabulary.eos_token_ids))
    theirs, mask = xgrammar.GrammarCompiler(info, max_threads=1), np.zeros(vocabulary.num_words, dtype=np.int32)
    print("ms: our compile, first output, later output; xgrammar's compile, output")
    for name, (format_, text) in CASES.items():
        tag, tokens = (
            json.dumps({"type": "structural_tag", "format": format_}),
            vocabulary.encode(text.encode(), markup=True),
        )
        start = time.process_time()
        grammar = ours.structural_tag(tag)
        times = [(time.process_time() - start) * 1000]
        times += (_mean_ms(one.fill_mask, one.accept, tokens, mask) for one in (grammar.matcher(), grammar.matcher()))
        start = time.process_time()
        peer = xgrammar.GrammarMatcher(theirs.compile_structural_tag(tag))
        times.append((time.process_time() - start) * 1000)
        times.append(_mean_ms(peer.fill_next_token_bitmask, peer.accept_token, tokens, mask))
        print(f"{name:30}", *(f"{ms:9.2f}" for ms in times))


if __name__ == "__main__":
    main()
