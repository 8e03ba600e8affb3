"""From text and conversations to token ids. Everything here may run on several threads at once."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.intake import windows
from structgen.engine.intake.chat_template import ChatTemplate
from structgen.engine.intake.literals import BREAK, Literals
from structgen.engine.intake.openings import Openings
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.engine.wire.sizes import outweighs
from structgen.models.images import ImageEncoder

_WHOLE_CHARS = 2 * windows.WINDOW_CHARS
_LONG_IDS = 20_000
_MOST_DATA = 8_000_000
MAX_TURNS = 10_000


class TooLongError(Exception):
    """A text has more tokens than were wanted."""


def check_turns(count: int) -> None:
    """Some templates go through all the turns for each one."""
    if count > MAX_TURNS:
        raise RequestError(f"has {count} turns; at most {MAX_TURNS} are allowed", "messages")


def check_data(data: Any) -> None:
    """What stands beside the messages' text is written into the prompt as JSON, by a call that holds the GIL."""
    if outweighs(data, _MOST_DATA, 32):
        cause = f"the tools, calls and template variables are over {_MOST_DATA} characters, at 32 for each value"
        raise RequestError(cause, "messages")


def check_length(text: str, max_chars: int, param: str) -> str:
    """Tokenizing takes a hundred times a text's size in memory, so that size has a limit."""
    if len(text) > max_chars:
        raise RequestError(f"has {len(text)} characters; --max-prompt-chars allows {max_chars}", param)
    return text


def _picked(items: list[int], places: list[int]) -> list[int]:
    return list(map(items.__getitem__, places))


class PromptEncoder:
    """A tokenizer with its chat template, and the image encoder of a model that has one."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        images: ImageEncoder | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        reasoning_parser: str = "auto",
    ) -> None:
        """`variables` go to the template where a request leaves them out."""
        self.tokenizer = tokenizer
        self.images = images
        tokenizer.chat_template = chat_template or (images and images.chat_template) or tokenizer.chat_template
        self.template = ChatTemplate(tokenizer, variables or {}, reasoning_parser, takes_images=images is not None)
        self.template_text = self.template.text
        vocabulary = tokenizer.get_vocab()
        self.max_token_chars = max(map(len, vocabulary))
        self._ids = list(range(max(vocabulary.values()) + 1))  # Prompts share these ints, and take 8 bytes a token.
        self.special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._literals = Literals(tokenizer, images.placeholder if images else None)
        self._openings = (
            Openings(tokenizer.backend_tokenizer, partial(_picked, self._ids)) if tokenizer.is_fast else None
        )
        # The first call clears saved padding and truncation, which is not safe among threads.
        self._adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]

    def encode(self, text: str, *, add_special_tokens: bool = True, most: int = sys.maxsize) -> list[int]:
        """The ids of a raw prompt, in which a special token's spelling is that token.

        A text that begins with the opening token gets no second one. A long text is given up with a TooLongError as
        soon as it has more than `most`.
        """
        ids = self._gathered(self._runs(text, add_special_tokens), len(text), most)
        return ids[1:] if add_special_tokens and self._adds_bos and ids[1:2] == ids[:1] else ids

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        """The tokenizer's own text for some ids."""
        tokenizer = self.tokenizer
        if len(ids) <= _LONG_IDS or not tokenizer.is_fast or tokenizer.clean_up_tokenization_spaces:
            return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return tokenizer.backend_tokenizer.decode_batch([ids], skip_special_tokens)[0]  # This one frees the GIL.

    def spelling_chars(self, ids: list[int]) -> int:
        """About how long the text of some ids is, found without making it."""
        lengths = self._token_lengths
        return sum(lengths[token] for token in ids if token < len(lengths))

    def render(self, messages: list[Message], chat: ChatOptions, max_chars: int = sys.maxsize) -> str:
        """The prompt that the chat template makes of a conversation, unless its texts are over `max_chars`."""
        check_turns(len(messages))
        check_data([[message.model_extra for message in messages], chat.tools, chat.template_kwargs])
        size = sum(len(text) for message in messages for text in message.texts())
        if size > max_chars:
            raise RequestError(f"has {size} characters; --max-prompt-chars allows {max_chars}", "messages")
        if broken := self._literals.broken(messages):  # The template is not to act on them either.
            return self.template.render(broken, chat).replace(BREAK, "")
        return self.template.render(messages, chat)

    def reuses_opening(self, messages: list[Message]) -> bool:
        """Not with a slow tokenizer, nor with markers in a user's text, whose tokenizer may take seconds to make."""
        return self._openings is not None and not self._literals.broken(messages)

    def encode_chat(
        self, messages: list[Message], chat: ChatOptions, rendered: str, most: int = sys.maxsize, salt: str = ""
    ) -> list[int]:
        """The ids of a rendered conversation. What a user or a tool wrote cannot close its turn and open another."""
        if broken := self._literals.broken(messages):
            text = self.template.render(broken, chat)
            ids = self._gathered(windows.windowed_ids(self._literals.backend, text), len(text), most)
        elif self._openings and len(rendered) <= _WHOLE_CHARS:
            ids = self._openings.encode(rendered, salt)
        else:
            ids = self.encode(rendered, add_special_tokens=False, most=most)
        # An image processor's template may leave the opening token to the tokenizer.
        opening = [self.tokenizer.bos_token_id]
        return opening + ids if self.images and self._adds_bos and ids[:1] != opening else ids

    def _runs(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        if len(text) <= _WHOLE_CHARS or not self.tokenizer.is_fast:
            yield self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            return
        backend = self.tokenizer.backend_tokenizer
        probe = backend.encode("a", add_special_tokens=add_special_tokens)
        own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        yield from itertools.chain(
            [probe.ids[: own[0]]], windows.windowed_ids(backend, text), [probe.ids[own[-1] + 1 :]]
        )

    def _gathered(self, runs: Iterator[list[int]], num_chars: int, most: int) -> list[int]:
        ids: list[int] = []
        for run in runs:
            ids += map(self._ids.__getitem__, run)
            if len(ids) > most and num_chars > _WHOLE_CHARS:
                raise TooLongError
        return ids

    @cached_property
    def _token_lengths(self) -> list[int]:
        return [len(self.tokenizer.convert_ids_to_tokens(token) or "") for token in self._ids]
