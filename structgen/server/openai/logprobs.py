"""Native logprob triples, whose third item is the token's bytes, in OpenAI's two shapes."""

import codecs
from collections.abc import Iterator
from typing import Any


def chat_logprobs(meta: dict[str, Any]) -> dict[str, Any]:
    """The `logprobs` of a chat choice."""

    def entry(triple: list[Any]) -> dict[str, Any]:
        return {"token": _spelling(triple[2]), "logprob": triple[0], "bytes": list(triple[2])}

    positions = _positions(meta, "output")
    return {"content": [{**entry(own), "top_logprobs": [entry(other) for other in top]} for own, top in positions]}


class CompletionLogprobsWriter:
    """The `logprobs` of one completion choice, event by event. Offsets count characters of the choice's text."""

    def __init__(self, echoed: str) -> None:
        self._echoed = echoed
        self._offset = len(echoed)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, meta: dict[str, Any]) -> dict[str, Any]:
        """The lists for the tokens of this event. The first event has those of an echoed prompt too."""
        prompt, output = _positions(meta, "input"), _positions(meta, "output")
        offsets = list(_prompt_offsets(self._echoed, [own[2] for own, _ in prompt]))
        for own, _ in output:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(own[2]))
        positions = prompt + output
        return {
            "tokens": [_spelling(own[2]) for own, _ in positions],
            "token_logprobs": [own[0] for own, _ in positions],
            "top_logprobs": [None if own[0] is None else _by_spelling(top) for own, top in positions],
            "text_offset": offsets,
        }


def _positions(meta: dict[str, Any], side: str) -> list[tuple[list[Any], list[list[Any]]]]:
    own = meta.get(f"{side}_token_logprobs", [])
    return list(zip(own, meta.get(f"{side}_top_logprobs") or [[]] * len(own), strict=True))


def _spelling(token: bytes) -> str:
    """Part of a character is written as OpenAI does it, with \\x escapes."""
    return token.decode("utf-8", "backslashreplace")


def _by_spelling(alternatives: list[list[Any]]) -> dict[str, float]:
    """Of two tokens that are spelt alike, the likelier stands."""
    spelt: dict[str, float] = {}
    for logprob, _, token in alternatives:
        spelt.setdefault(_spelling(token), logprob)
    return spelt


def _prompt_offsets(prompt: str, tokens: list[bytes]) -> Iterator[int]:
    """What the tokenizer added, such as an opening token or a leading space, takes no room in the prompt's text."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for position, token in enumerate(tokens):
        yield min(offset, len(prompt))
        piece = decoder.decode(token)
        if offset == 0 and position < 2 and not prompt.startswith(piece):
            piece = piece[1:] if prompt.startswith(piece[1:]) else ""
        offset += len(piece)
