"""The CPU time of a mask under recursive grammars, beside xgrammar and llguidance given the same grammars.

python -m benchmarks.grammars.recursive TOKENIZER [--cases json markup]

A run compiles the grammar afresh, then masks and accepts each token of the text. The least of the runs is shown.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance.hf
import numpy as np
import xgrammar
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark, is_lark_syntax
from transformers import AutoTokenizer

from benchmarks.grammars.recursive_cases import CASES
from structgen_grammars import GrammarCompiler
from structgen_grammars.matching.matcher import Mask

Step = tuple[Callable[[Mask], object], Callable[[int], bool]]  # Fills a mask; accepts a token


class Timing(NamedTuple):
    mean_us: float  # Infinite if the engine failed
    compile_ms: float
    note: str = ""


def engines(tokenizer: Any) -> dict[str, Callable[[str], Step]]:
    """For each engine, a function from a grammar to a new matcher."""
    ours = GrammarCompiler(tokenizer, cache_bytes=0)
    native = llguidance.hf.from_tokenizer(tokenizer)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=len(tokenizer))

    def with_structgen(grammar: str) -> Step:
        matcher = ours.ebnf(grammar).matcher()
        return matcher.fill_mask, matcher.accept

    def with_llguidance(grammar: str) -> Step:
        matcher = LLMatcher(native, any_to_lark(grammar), log_level=0)
        return lambda mask: matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes), matcher.consume_token

    def with_xgrammar(grammar: str) -> Step:
        compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        source = xgrammar.Grammar.from_lark(grammar) if is_lark_syntax(grammar) else grammar
        matcher = xgrammar.GrammarMatcher(compiler.compile_grammar(source))
        return matcher.fill_next_token_bitmask, matcher.accept_token

    return {"structgen": with_structgen, "llguidance": with_llguidance, "xgrammar": with_xgrammar}


def run(engine: Callable[[str], Step], grammar: str, tokens: list[int], mask: Mask, limit_s: float) -> Timing:
    """An engine that passes `limit_s` is judged on the tokens so far."""
    start = time.process_time()
    fill, accept = engine(grammar)
    compiled, deadline = time.process_time(), time.monotonic() + limit_s
    done = 0
    for done, token in enumerate(tokens, 1):
        fill(mask)
        if not accept(token):
            return Timing(np.inf, (compiled - start) * 1e3, f"fails at token {done}")
        if time.monotonic() > deadline and time.process_time() - compiled > limit_s:  # The first clock is cheap.
            break
    note = f"first {done} tokens" if done < len(tokens) else ""
    return Timing((time.process_time() - compiled) / done * 1e6, (compiled - start) * 1e3, note)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time masks under recursive grammars.")
    parser.add_argument("tokenizer", help="a transformers folder or model name")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=5, help="of each engine that gets through the text")
    parser.add_argument("--limit", type=float, default=2.0, help="CPU seconds for one run's masks")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    mask, compared = np.empty((len(tokenizer) + 31) // 32, dtype=np.int32), engines(tokenizer)
    for name in args.cases:
        grammar, text = CASES[name]
        tokens = tokenizer.encode(text, add_special_tokens=False)
        timings = {label: run(engine, grammar, tokens, mask, args.limit) for label, engine in compared.items()}
        for _ in range(args.runs - 1):
            for label in [label for label, timing in timings.items() if not timing.note]:
                timings[label] = min(timings[label], run(compared[label], grammar, tokens, mask, args.limit))
        best_peer = min(timing.mean_us for label, timing in timings.items() if label != "structgen")
        print(f"{name}: {len(tokens)} tokens, {timings['structgen'].mean_us / best_peer:.2f} of the quicker peer")
        for label, timing in timings.items():
            figures = f"{timing.mean_us:>10,.1f} µs a mask{timing.compile_ms:>9,.0f} ms to compile"
            print(f"  {label:<11}{figures}  {timing.note}")


if __name__ == "__main__":
    main()
