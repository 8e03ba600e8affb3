"""Rewrites a tokenizer.json so that encoding any text gives tokens that spell exactly that text.

A model's own tokenizer does not promise this: it may prepend a space, normalise Unicode, or turn the characters
"<|im_end|>" into a control token. Forced text is encoded in mid-output, where each of those would corrupt it.
"""

# ruff: noqa: SIM905 (long lists of names read better as words)

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Stands for SentencePiece's "▁", so that a real "▁" in the text falls back to bytes and is not read as a space.
_SPACE = "\ufdd0"
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_HTML_TAGS = frozenset(
    "a b bbox blockquote body br caption code div em footer h1 h2 h3 h4 h5 h6 head header hr html i iframe img li ol p "
    "pre s span strong sub sup table tbody td tfoot th thead title tr u ul".split()
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@dataclass(frozen=True, slots=True)
class TokenizerSpec:
    """A rewritten tokenizer. Text never encodes to a token in `control` or `markup`, which map ids to spellings."""

    json_text: str
    size: int
    eos_token_ids: tuple[int, ...]
    control: dict[int, str]  # Special tokens, end-of-sequence tokens and unused ids.
    markup: dict[int, str]  # Added tokens such as "<tool_call>" that are shown as text.


def is_markup(name: str) -> bool:
    """Whether an added token that is not special is the model's own markup, and not a piece of ordinary text."""
    return name[:1] + name[-1:] == "<>" and name[1:-1].removeprefix("/") not in _HTML_TAGS


def rewrite_tokenizer(json_text: str, size: int | None, eos_ids: list[int], special_ids: list[int]) -> TokenizerSpec:
    """Fit a tokenizer.json to `size` tokens (None: as many as it has)."""
    config = json.loads(json_text)
    model = config["model"]
    pieces = _pieces(model)
    added = {token["id"]: token for token in config["added_tokens"] if not _BYTE_PIECE.fullmatch(token["content"])}
    pieces.update({index: token["content"] for index, token in added.items()})
    size = max(pieces) + 1 if size is None else size
    eos_token_ids = tuple(index for index in dict.fromkeys(eos_ids) if 0 <= index < size)
    if not eos_token_ids:
        raise ValueError(f"no end-of-sequence token among the {size} of the vocabulary; pass eos_token_ids")

    special = {*eos_token_ids, *special_ids, *(index for index, token in added.items() if token["special"])}
    control = {index: pieces.get(index, "") for index in range(size) if index in special or index not in pieces}
    added_text = [index for index in added if index < size and index not in control]
    markup = {index: pieces[index] for index in added_text if is_markup(pieces[index])}
    # llguidance sets every added token of that shape apart from text, so one such as "<td>" becomes a plain piece.
    added_text = [index for index in added_text if index in markup or pieces[index][0] + pieces[index][-1] != "<>"]
    hidden = {index: f"<\ufdd1{index}\ufdd1>" for index in (*control, *markup)}

    byte_level = any(
        step["type"] == "ByteLevel" for key in ("decoder", "pre_tokenizer") for step in _steps(config[key])
    )
    space = "▁" if byte_level else _SPACE
    names = [hidden.get(index) or pieces[index].replace("▁", space) for index in range(size)]
    _rename_pieces(model, names, space)
    config["added_tokens"] = [_added(index, names[index], index in hidden) for index in sorted({*hidden, *added_text})]
    _make_lossless(config, byte_level)
    return TokenizerSpec(json.dumps(config), size, eos_token_ids, control, markup)


def byte_tokenizer(size: int = 257) -> TokenizerSpec:
    """Ids 0 to 255 are the bytes and 256 ends the sequence. Any further ones are control tokens."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(spare)): byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    text = json.dumps(
        {"version": "1.0", "added_tokens": [], "pre_tokenizer": _BYTE_LEVEL, "decoder": None, "model": model}
    )
    return rewrite_tokenizer(text, size, [256], [])


def _pieces(model: dict[str, Any]) -> dict[int, str]:
    if model["type"] == "Unigram":
        return {index: piece for index, (piece, _) in enumerate(model["vocab"])}
    if model["type"] == "BPE" and not model.get("continuing_subword_prefix") and not model.get("end_of_word_suffix"):
        return {index: piece for piece, index in model["vocab"].items()}
    raise ValueError(f"constraints need a byte-level or SentencePiece tokenizer, and this {model['type']} is neither")


def _rename_pieces(model: dict[str, Any], names: list[str], space: str) -> None:
    if model["type"] == "Unigram":
        scores = {index: score for index, (_, score) in enumerate(model["vocab"])}
        model["vocab"] = [[name, scores.get(index, 0.0)] for index, name in enumerate(names)]
        return
    vocab = {name: index for index, name in enumerate(names)}
    unknown = model["vocab"].get(model.get("unk_token"), len(names))
    # There may be half a million. As strings they are several times as quick to write and to read, and no piece of
    # a merge has a space.
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    renamed = ((left.replace("▁", space), right.replace("▁", space)) for left, right in pairs)
    kept = ((left, right) for left, right in renamed if left in vocab and right in vocab and left + right in vocab)
    merges = [f"{left} {right}" for left, right in kept if " " not in left + right]
    model.update(vocab=vocab, merges=merges, dropout=None, unk_token=names[unknown] if unknown < len(names) else None)


def _added(index: int, content: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {"id": index, "content": content, "special": special, "normalized": not special, **flags}


def _make_lossless(config: dict[str, Any], byte_level: bool) -> None:
    """Keep how text is split, and drop whatever changes it."""
    splitters = [step for step in _steps(config["pre_tokenizer"]) if not step["type"].startswith("Whitespace")]
    for step in splitters:
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
        elif step["type"] == "Metaspace":
            step.update(replacement=_SPACE, prepend_scheme="never")
    config.update(post_processor=None, padding=None, truncation=None)
    config["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    if byte_level:
        config.update(normalizer=None, decoder=_BYTE_LEVEL)
        return
    config["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    to_space = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    config["decoder"] = {"type": "Sequence", "decoders": [to_space, {"type": "ByteFallback"}]}


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a pre-tokenizer or decoder, with sequences flattened."""
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
    for step in stage.get("pretokenizers") or stage.get("decoders") or ():
        yield from _steps(step)
