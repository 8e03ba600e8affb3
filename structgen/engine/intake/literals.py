"""Keeping markup tokens out of what a user or a tool wrote, so that it cannot close a turn or open a thought."""

import json
import re
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from structgen.engine.wire.requests import Message, TextPart
from structgen_grammars.tokenizer_spec import is_markup

BREAK = "\ufdd2"  # A noncharacter. Added tokens are looked for before it is taken out again.
_BRACKETED = re.compile(r"<[^<>\[\]]{1,200}>|\[[^<>\[\]]{1,200}\]")
_UNTRUSTED = ("user", "tool")


class Literals:
    """Breaks up the markers in a conversation, for a copy of the tokenizer that then reads them as plain text."""

    def __init__(self, tokenizer: Any, placeholder: str | None = None) -> None:
        """An image's `placeholder` is plain text in any role's message."""
        self._markers_in_any_role = set(filter(None, [placeholder]))
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._markers = {token.content for token in added if token.special or is_markup(token.content)}
        self._markers |= self._markers_in_any_role
        self._openings = {marker[:1] for marker in self._markers}
        # A model may have thousands, and a pattern that listed them all would try each at every bracket.
        odd = sorted(marker for marker in self._markers if not _BRACKETED.fullmatch(marker))
        # Apart, since an odd one may stand between brackets.
        self._candidates = [_BRACKETED, *([re.compile("|".join(map(re.escape, odd)))] if odd else [])]

    def broken(self, messages: list[Message]) -> list[Message] | None:
        """None if nothing needs it."""
        changed = list(map(self._broken, messages))
        return None if all(new is old for new, old in zip(changed, messages, strict=True)) else changed

    @cached_property
    def backend(self) -> Tokenizer:
        """The copy. It shares the model if it can, since copying a large one holds the GIL for seconds."""
        own, markers = self._tokenizer.backend_tokenizer, self._markers
        pieces = (marker for marker in markers if own.model.token_to_id(marker) is not None)
        is_reachable = any([token.value for token in own.model.tokenize(piece)] == [piece] for piece in pieces)
        backend = Tokenizer(self._model_without_markers() if is_reachable else own.model)
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *filter(None, [own.normalizer])])
        backend.pre_tokenizer = own.pre_tokenizer
        added = (token for _, token in sorted(own.get_added_tokens_decoder().items()))
        backend.add_tokens([_unnormalized(token) if token.content in markers else token for token in added])
        return backend

    def _model_without_markers(self) -> models.Model:
        """No merge and no piece of it leads to one."""
        config, markers = json.loads(self._tokenizer.backend_tokenizer.to_str()), self._markers
        model = config["model"]
        if model["type"] == "BPE":
            model["merges"] = [merge for merge in model["merges"] if "".join(merge) not in markers]
        elif model["type"] == "Unigram":
            model["vocab"] = [[piece, -1e9 if piece in markers else score] for piece, score in model["vocab"]]
        return Tokenizer.from_str(json.dumps(config)).model

    def _broken(self, message: Message) -> Message:
        markers = self._markers if message.role in _UNTRUSTED else self._markers_in_any_role
        if not markers:
            return message
        whole = "".join(message.texts())
        if not any(opening in whole for opening in self._openings):  # Far quicker than a pattern's search.
            return message
        if not any(found[0] in markers for pattern in self._candidates for found in pattern.finditer(whole)):
            return message

        def broken(text: str) -> str:
            for pattern in self._candidates:
                text = pattern.sub(lambda found: BREAK.join(found[0]) if found[0] in markers else found[0], text)
            return text

        if isinstance(message.content, str):
            return message.model_copy(update={"content": broken(whole)})
        # A template may join the parts, and so the halves of a marker.
        parts = [
            TextPart(type="text", text=BREAK * bool(index) + broken(part.text)) if isinstance(part, TextPart) else part
            for index, part in enumerate(message.parts())
        ]
        return message.model_copy(update={"content": parts})


def _unnormalized(token: AddedToken) -> AddedToken:
    """It is then looked for in the text as it came."""
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)
