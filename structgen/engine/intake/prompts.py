"""From text and conversations to token ids. Everything here may run on several threads at once."""

# ruff: noqa: SIM905 (long lists of names read better as words)

import copy
import itertools
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from structgen.engine.errors import ConfigError, RequestError
from structgen.engine.intake import windows
from structgen.engine.intake.openings import Openings
from structgen.engine.thinking.habits import find_habits
from structgen.engine.wire.requests import ChatOptions, Message, TextPart
from structgen.engine.wire.sizes import outweighs
from structgen.models.images import ImageEncoder

# Arguments of `apply_chat_template` itself, which a request's template variables must not reach.
_RESERVED = frozenset(
    "add_generation_prompt chat_template continue_final_message conversation conversations documents max_length "
    "messages padding return_assistant_tokens_mask return_dict return_tensors sanitize_control_tokens self tokenize "
    "tokenizer_kwargs tools truncation".split()
)
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
_IMAGE = {"type": "image"}
_WHOLE_CHARS = 2 * windows.WINDOW_CHARS
_LONG_IDS = 20_000
_MOST_DATA = 8_000_000
MAX_TURNS = 10_000


class TooLongError(Exception):
    """A text has more tokens than were wanted."""


def read_chat_template(setting: str) -> str:
    """The template that `chat_template` holds or names."""
    if "{{" in setting or "{%" in setting:
        template = setting
    else:
        try:
            template = Path(setting).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"chat_template: is neither a Jinja template nor a readable file: {error}") from None
    if "{{" not in template:
        raise ConfigError(f"chat_template: {setting} is not a Jinja template")
    try:
        # The tag `generation` is transformers' own.
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"chat_template: is not a valid Jinja template: line {error.lineno}: {error}") from None
    return template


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
        templates = tokenizer.chat_template or ""
        self.template_text: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        vocabulary = tokenizer.get_vocab()
        self.max_token_chars = max(map(len, vocabulary))
        self._ids = list(range(max(vocabulary.values()) + 1))  # Prompts share these ints, and take 8 bytes a token.
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._sanitizer_lock = threading.Lock()
        self._openings = Openings(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        self.encode("")  # The first call clears saved padding and truncation, which is not safe among threads.
        self._variables: Mapping[str, Any] = {}
        self.habits = find_habits(self._try, self.template_text, tokenizer.get_added_vocab(), reasoning_parser)
        self._variables = variables or {}

    def encode(self, text: str, *, add_special_tokens: bool = True, most: int = sys.maxsize) -> list[int]:
        """The ids of a raw prompt, in which a special token's spelling is that token.

        A long text is given up with a TooLongError as soon as it has more than `most`.
        """
        ids: list[int] = []
        for run in self._runs(text, add_special_tokens):
            ids += map(self._ids.__getitem__, run)
            if len(ids) > most and len(text) > _WHOLE_CHARS:
                raise TooLongError
        return ids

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
        return self._apply_template(self.tokenizer, messages, chat, tokenize=False)

    def encode_chat(
        self, messages: list[Message], chat: ChatOptions, rendered: str, most: int = sys.maxsize, salt: str = ""
    ) -> list[int]:
        """The ids of a rendered conversation. What a user or a tool wrote cannot close its turn and open another."""
        written = (text for message in messages if message.role in ("user", "tool") for text in message.texts())
        if any(map(self._special.search, written)):
            if len(rendered) > _WHOLE_CHARS and most < sys.maxsize:  # The sanitizer takes it whole.
                self.encode(rendered, add_special_tokens=False, most=most)
            with self._sanitizer_lock:  # Sanitizing switches the tokenizer's mode back and forth.
                ids = self._apply_template(
                    self._sanitizer, messages, chat, tokenize=True, return_dict=False, sanitize_control_tokens=True
                )
        elif self._openings and len(rendered) <= _WHOLE_CHARS:
            ids = list(map(self._ids.__getitem__, self._openings.encode(rendered, salt)))
        else:
            ids = self.encode(rendered, add_special_tokens=False, most=most)
        # An image processor's template may leave the opening token to the tokenizer.
        opening = self.encode("")[:1] if self.images else []
        return opening + ids if opening == [self.tokenizer.bos_token_id] and ids[:1] != opening else ids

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

    def _apply_template(self, tokenizer: Any, messages: list[Message], chat: ChatOptions, **arguments: Any) -> Any:
        if not self.template_text:
            raise RequestError("this model has no chat template; send text, or start with --chat-template", "messages")
        for name in _RESERVED.intersection(chat.template_kwargs):
            raise RequestError("is not a template variable", f"chat_template_kwargs.{name}")
        turns = [self._turn(message, f"messages[{index}].content") for index, message in enumerate(messages)]
        try:
            result = tokenizer.apply_chat_template(
                turns,
                tools=chat.tools or None,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **arguments,
                **{**self._variables, **chat.template_kwargs},
            )
            if isinstance(result, str):
                result.encode()  # A message's further keys have not been checked for lone surrogates.
        except Exception as error:  # A template is a program, and may fail in any way on a conversation.
            raise RequestError(f"the chat template refused the conversation: {error}"[:500], "messages") from None
        return result

    def _try(self, turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        chat = ChatOptions(template_kwargs=variables, add_generation_prompt=turns[-1]["role"] != "assistant")
        try:
            return self.render([Message(**turn) for turn in turns], chat)
        except RequestError:
            return ""

    def _turn(self, message: Message, param: str) -> dict[str, Any]:
        if message.content is None and message.role != "assistant":
            raise RequestError("is required", param)
        content: str | list[dict[str, str]]
        if self.images:
            content = [{"type": "text", "text": p.text} if isinstance(p, TextPart) else _IMAGE for p in message.parts()]
        elif isinstance(message.content, list) and not all(isinstance(part, TextPart) for part in message.content):
            raise RequestError("this model does not take images", param)
        else:
            content = "\n".join(message.texts())
        unknown_role = message.role == "developer" and "developer" not in self.template_text
        return {
            **(message.model_extra or {}),
            "role": "system" if unknown_role else message.role,
            "content": content,
        }

    @cached_property
    def _token_lengths(self) -> list[int]:
        return [len(self.tokenizer.convert_ids_to_tokens(token) or "") for token in self._ids]

    @cached_property
    def _sanitizer(self) -> Any:
        return copy.deepcopy(self.tokenizer)
