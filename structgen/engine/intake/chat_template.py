"""From a conversation to a prompt's text."""

# ruff: noqa: SIM905 (long lists of names read better as words)

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from structgen.engine.errors import ConfigError, RequestError
from structgen.engine.intake.system_turns import SYSTEM_ROLES, with_system_turns_joined
from structgen.engine.thinking.habits import find_habits
from structgen.engine.wire.requests import ChatOptions, Message, TextPart

# Arguments of `apply_chat_template` itself, which a request's template variables must not reach.
_RESERVED = frozenset(
    "add_generation_prompt chat_template continue_final_message conversation conversations documents max_length "
    "messages padding return_assistant_tokens_mask return_dict return_tensors sanitize_control_tokens self tokenize "
    "tokenizer_kwargs tools truncation".split()
)
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
_IMAGE = {"type": "image"}
_SPACES = ("▁", "Ġ")  # In the pieces of SentencePiece, and in byte-level ones.
_LATER_SYSTEM_TURNS = ("system system user", "system developer user", "system user assistant system user")


def read_chat_template(setting: str) -> str:
    """The template that `chat_template` holds or names."""
    if "{{" in setting or "{%" in setting:
        template = setting
    else:
        try:
            template = Path(setting).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"chat_template: is neither a Jinja template nor a readable file: {error}") from None
        if setting.endswith(".json"):
            template = _unwrapped(template, setting)
    if "{{" not in template:
        raise ConfigError(f"chat_template: {setting} is not a Jinja template")
    try:
        # The tag `generation` is transformers' own.
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"chat_template: is not a valid Jinja template: line {error.lineno}: {error}") from None
    return template


def _unwrapped(text: str, file: str) -> str:
    """The template in a chat_template.json or tokenizer_config.json."""
    try:
        template = json.loads(text)["chat_template"]
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str):
        raise ConfigError(f'chat_template: {file} is no JSON object with one template under "chat_template"')
    return template


def check_variables(variables: Mapping[str, Any], param: str) -> None:
    for name in _RESERVED.intersection(variables):
        raise RequestError("is not a template variable", f"{param}.{name}")
    if not isinstance(variables.get("enable_thinking"), bool | None):  # A template would take "false" for true.
        raise RequestError("must be true or false", f"{param}.enable_thinking")


class ChatTemplate:
    """A tokenizer's template, with what it was found to need. `defaults` are variables for requests that lack them."""

    def __init__(
        self, tokenizer: Any, defaults: Mapping[str, Any], reasoning_parser: str, *, takes_images: bool
    ) -> None:
        templates = tokenizer.chat_template or ""
        self.text: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._defaults = defaults
        self._tokenizer = tokenizer
        self._takes_images = takes_images
        self.habits = find_habits(self._try, self.text, tokenizer.get_added_vocab(), reasoning_parser)

    def defaults_for(self, chat: ChatOptions) -> Mapping[str, Any]:
        return {} if chat.is_tuned else self._defaults

    def render(self, messages: list[Message], chat: ChatOptions) -> str:
        if not self.text:
            raise RequestError("this model has no chat template; send text, or start with --chat-template", "messages")
        check_variables(chat.template_kwargs, "chat_template_kwargs")
        for index, message in enumerate(messages):
            if not isinstance(message.content, str):
                self._check(message, f"messages[{index}].content")
        if messages and messages[0].role in SYSTEM_ROLES and not (chat.is_probe or self._takes_system_turn):
            messages = with_system_turns_joined(messages, keeps_first=False)
        if any(message.role in SYSTEM_ROLES for message in messages[1:]) and not self._takes_later_system_turns:
            messages = with_system_turns_joined(messages, keeps_first=True)
        defaults, habits = self.defaults_for(chat), self.habits
        if habits is None:
            return self._apply(messages, chat, {**defaults, **chat.template_kwargs})
        if chat.thinks is None:
            return self._apply(messages, chat, habits.understood({**defaults, **chat.template_kwargs}))
        switch = habits.on if chat.thinks else habits.off
        # The request's own value of the switch may say how hard to think, but not whether to.
        own = {
            name: value for name, value in chat.template_kwargs.items() if name not in switch or (chat.thinks and value)
        }
        prompt = self._apply(messages, chat, habits.understood({**defaults, **switch, **own}))
        return habits.opened(prompt) if chat.thinks else habits.closed(prompt)

    def _apply(self, messages: list[Message], chat: ChatOptions, variables: Mapping[str, Any]) -> str:
        try:
            prompt = self._tokenizer.apply_chat_template(
                list(map(self._turn, messages)),
                tools=chat.tools or None,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
            prompt.encode()  # A message's further keys have not been checked for lone surrogates.
        except Exception as error:  # A template is a program, and may fail in any way on a conversation.
            raise RequestError(f"the chat template refused the conversation: {error}"[:500], "messages") from None
        return prompt

    def _try(self, turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        chat = ChatOptions(add_generation_prompt=turns[-1]["role"] != "assistant")
        try:
            return self._apply([Message(**turn) for turn in turns], chat, variables)
        except RequestError:
            return ""

    def _check(self, message: Message, param: str) -> None:
        if message.content is None and message.role != "assistant":
            raise RequestError("is required", param)
        if not self._takes_images and len(message.texts()) < len(message.parts()):
            raise RequestError("this model does not take images", param)

    def _turn(self, message: Message) -> dict[str, Any]:
        content: str | list[dict[str, str]]
        if self._takes_images:
            content = [{"type": "text", "text": p.text} if isinstance(p, TextPart) else _IMAGE for p in message.parts()]
        else:
            content = "\n".join(message.texts())
        role = "system" if message.role == "developer" and "developer" not in self.text else message.role
        return {**(message.model_extra or {}), "role": role, "content": content}

    @cached_property
    def spaced_after(self) -> int | None:
        """The last token of a prompt, if a reply's first token then has a space before it, as in SentencePiece."""
        user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "probe"}
        prompt, whole = (
            self._tokenizer.encode(self._try(turns, {}), add_special_tokens=False) for turns in ([user], [user, reply])
        )
        if not prompt or whole[: len(prompt)] != prompt or len(whole) == len(prompt):
            return None
        piece = self._tokenizer.convert_ids_to_tokens(whole[len(prompt)])
        return prompt[-1] if piece.startswith(_SPACES) else None

    @cached_property
    def _takes_system_turn(self) -> bool:
        return self._keeps("system user") or not self._keeps("user")  # One that takes neither is not understood.

    @cached_property
    def _takes_later_system_turns(self) -> bool:
        return all(map(self._keeps, _LATER_SYSTEM_TURNS))

    def _keeps(self, roles: str) -> bool:
        """Whether it neither refuses turns of these roles nor drops one in silence."""
        turns = [{"role": role, "content": f"probe_{index}"} for index, role in enumerate(roles.split())]
        prompt = self._try(turns, {})
        return all(turn["content"] in prompt for turn in turns)
