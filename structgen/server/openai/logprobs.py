"""Native logprob triples, whose third item is the token's bytes, in OpenAI's two shapes."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

from structgen.engine.wire.lazy import LazyList

# How many times as long as a native triple each of these takes to make and write.
_CHAT_ENTRY = 3
_BY_SPELLING = 2


def chat_logprobs(meta: dict[str, Any]) -> dict[str, Any]:
    """The `logprobs` of a chat choice."""
    own, top = meta.get("output_token_logprobs", ()), meta.get("output_top_logprobs", ())

    def entry(triple: list[Any]) -> dict[str, Any]:
        return {"token": _spelling(triple[2]), "logprob": triple[0], "bytes": list(triple[2])}

    def position(index: int) -> dict[str, Any]:
        return {**entry(own[index]), "top_logprobs": [entry(other) for other in top[index]] if top else []}

    return {"content": LazyList(range(len(own)), position, _CHAT_ENTRY * _weight(meta)), "refusal": None}


class CompletionLogprobsWriter:
    """The `logprobs` of one completion choice, event by event. Offsets count characters of the choice's text."""

    def __init__(self, echoed: str) -> None:
        self._echoed = echoed
        self._offset = len(echoed)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, meta: dict[str, Any]) -> dict[str, Any]:
        """The lists for the tokens of this event. The first event has those of an echoed prompt too."""
        prompt, output = meta.get("input_token_logprobs", ()), meta.get("output_token_logprobs", ())
        offsets = list(_prompt_offsets(self._echoed, (own[2] for own in prompt)))
        for own in output:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(own[2]))

        def at(kind: str, index: int) -> Any:
            side, index = ("input", index) if index < len(prompt) else ("output", index - len(prompt))
            triples = meta.get(f"{side}_{kind}_logprobs")
            return triples[index] if triples else []

        def top(index: int) -> dict[str, float] | None:
            return None if at("token", index)[0] is None else _by_spelling(at("top", index))

        indices, weight = range(len(offsets)), _BY_SPELLING * _weight(meta)
        return {
            "tokens": LazyList(indices, lambda index: _spelling(at("token", index)[2]), weight),
            "token_logprobs": LazyList(indices, lambda index: at("token", index)[0], weight),
            "top_logprobs": LazyList(indices, top, weight),
            "text_offset": offsets,
        }


def _weight(meta: dict[str, Any]) -> int:
    """That of the native triples of one position."""
    return sum(meta[name].item_weight for name in ("output_token_logprobs", "output_top_logprobs") if name in meta) or 1


def _spelling(token: bytes) -> str:
    """Part of a character is written as OpenAI does it, with \\x escapes."""
    return token.decode("utf-8", "backslashreplace")


def _by_spelling(alternatives: list[list[Any]]) -> dict[str, float]:
    """Of two tokens that are spelt alike, the likelier stands."""
    spelt: dict[str, float] = {}
    for logprob, _, token in alternatives:
        spelt.setdefault(_spelling(token), logprob)
    return spelt


def _prompt_offsets(prompt: str, tokens: Iterable[bytes]) -> Iterator[int]:
    """What the tokenizer added, such as an opening token or a leading space, takes no room in the prompt's text."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for position, token in enumerate(tokens):
        yield min(offset, len(prompt))
        piece = decoder.decode(token)
        if offset == 0 and position < 2 and not prompt.startswith(piece):
            piece = piece[1:] if prompt.startswith(piece[1:]) else ""
        offset += len(piece)
