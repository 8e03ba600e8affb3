"""From a GGUF file's vocabulary to a tokenizer's files.

transformers can do this too, but before 5.27 it splits text as GPT-2 does and cuts up tokens such as <think>.
"""

import json
import logging
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_SPACE = "▁"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
# A file only names its way of splitting text. Each is some patterns, which cut it in turn.
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **{name: [_LLAMA3] for name in ("llama3", "llama-v3", "llama-bpe", "lfm2", "dbrx", "smaug-bpe")},
    **{name: [_QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    "qwen35": [rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "tekken": [rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"],
    "gpt-4o": [rf"{_CASED[0]}{_SUFFIX}?|{_CASED[1]}{_SUFFIX}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"],
}
_COMPOSES = ("qwen2", "deepseek-r1-qwen", "qwen35")  # Unicode's NFC comes first.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "tekken", "gpt-4o")  # A word in the vocabulary needs no merges.
# A file names one or two end tokens, and llama.cpp knows the others by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"}
_ENDS |= {"<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)


def end_tokens(values: Json) -> list[int]:
    named = [values.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    added = {token: index for index, (token, kind) in enumerate(_entries(values)) if kind != TokenType.NORMAL}
    if "<|return|>" in added:  # gpt-oss ends each channel's message with it, and goes on.
        added.pop("<|end|>", None)
    found = [*named, *sorted(added[token] for token in _ENDS & added.keys())]
    return [index for index in dict.fromkeys(found) if index is not None]


def save_tokenizer(values: Json, folder: Path) -> None:
    """Writes nothing for a kind of tokenizer that we do not know, so that --tokenizer-path can name one."""
    kind, split = values.get("tokenizer.ggml.model"), values.get("tokenizer.ggml.pre")
    entries = _entries(values)
    if kind == "gpt2" and split in _SPLITS:
        tokenizer = _of_bytes(values, [token for token, _ in entries], split)
    elif kind in ("llama", "gemma4"):
        # llama.cpp's converter spells added tokens with real spaces.
        entries = [(token.replace(" ", _SPACE), own) for token, own in entries]
        tokenizer = _of_pieces(values, [token for token, _ in entries])
    else:
        logger.warning("The GGUF file's tokenizer is of a kind that is not supported: %r, split as %r.", kind, split)
        return
    added = [(token, own) for token, own in entries if own in (*_SPECIAL, TokenType.USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=own in _SPECIAL) for token, own in added])
    ids = {name: values.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
    named = {f"{name}_token": entries[index][0] for name, index in ids.items() if index is not None}
    if values.get("tokenizer.ggml.add_bos_token", kind == "llama" or split == "llama-bpe") and "bos_token" in named:
        bos = named["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, ids["bos"])])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "chat_template": values.get("tokenizer.chat_template"), **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")


def _entries(values: Json) -> list[tuple[str, int]]:
    """Each token with its type, less those that only pad the list to the embeddings' height."""
    tokens = values.get("tokenizer.ggml.tokens", [])
    entries = list(
        zip(tokens, values.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens), strict=True)
    )
    while entries and entries[-1][0] == f"[PAD{len(entries) - 1}]":
        entries.pop()
    return entries


def _of_bytes(values: Json, tokens: list[str], split: str) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(values), ignore_merges=split in _WHOLE_WORDS))
    if split in _COMPOSES:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _of_pieces(values: Json, tokens: list[str]) -> Tokenizer:
    """SentencePiece's BPE, whose merges follow from the tokens' scores."""
    from transformers.tokenization_utils_base import generate_merges

    vocabulary = {token: index for index, token in enumerate(tokens)}
    is_gemma = values["general.architecture"].startswith("gemma")  # Its added tokens have no scores, but are in order.
    scores = range(0, -len(tokens), -1) if is_gemma else values["tokenizer.ggml.scores"]
    merges = _merges(values) or generate_merges(vocabulary, dict(zip(tokens, scores, strict=False)))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if values.get("tokenizer.ggml.add_space_prefix", True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", 1, 0))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _merges(values: Json) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in values.get("tokenizer.ggml.merges", ())]
