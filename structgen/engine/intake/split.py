"""Splitting a request into its prompts, each with the values that apply to it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.ipc.messages import LogprobOptions
from structgen.engine.wire.requests import GenerateOptions, GenerateRequest, ImagePart, Message, PromptRequest
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS, SamplingParams
from structgen.engine.wire.sizes import outweighs
from structgen_grammars import Constraint, GrammarError
from structgen_grammars.constraint import json_text

MAX_CONSTRAINT_CHARS = 16_000_000
MAX_SALT_CHARS = 4096
_VALUE_CHARS = 16  # What a value counts for, beside its text.
_QUICK_CHARS = 500_000


@dataclass(frozen=True, slots=True)
class Item:
    """One prompt of a request. The fields that end in `param` say how errors name the one before."""

    prompt: str | list[int] | list[Message]
    prompt_param: str
    params: SamplingParams
    params_param: str = "sampling_params"
    constraint: Constraint | None = None
    constraint_param: str = ""
    source: str | None = None
    prediction: str | None = None
    return_fields: bool = False
    logprobs: LogprobOptions | None = None
    processor: str | None = None
    adapter: str | None = None
    images: tuple[tuple[str, str], ...] = ()  # Each image's source, and how errors name it.
    cache_salt: str = ""
    add_special_tokens: bool = True

    def locate(self, param: str) -> str:
        """Where in the request a field stands that the core names as "sampling_params.<name>"."""
        if self.constraint and param == f"sampling_params.{self.constraint.kind}":
            return self.constraint_param
        return param.replace("sampling_params", self.params_param)


class Batch:
    """A request's prompts, and a way to read any per-prompt field for one of them."""

    def __init__(self, request: PromptRequest) -> None:
        self._request = request
        self.input_name = request.chosen_field()
        value = getattr(request, self.input_name)
        if value == []:
            raise RequestError("must not be empty", self.input_name)
        self.is_batch = isinstance(value, list) and isinstance(value[0], str | list)
        self.prompts: list[Any] = value if self.is_batch else [value]

    def prompt_param(self, index: int) -> str:
        """How errors name a prompt."""
        return f"{self.input_name}[{index}]" if self.is_batch else self.input_name

    def pick(self, name: str, index: int) -> Any:
        """The field's value for one prompt."""
        value = getattr(self._request, name)
        if not isinstance(value, list):
            return value
        if not value and name in ("custom_logit_processor", "lora_path", "image_data", "cache_salt", "extra_key"):
            return None
        if len(value) != len(self.prompts):
            raise RequestError(f"a list needs one entry for each prompt: {len(self.prompts)}, not {len(value)}", name)
        return value[index]


def split_request(request: GenerateRequest, batch: Batch, options: GenerateOptions) -> list[Item]:
    """One item for each prompt."""
    if request.chat_template_kwargs and request.messages is None:
        raise RequestError("needs messages, since a raw prompt goes through no chat template", "chat_template_kwargs")
    shared = not isinstance(request.sampling_params, list)
    items: list[Item] = []
    texts: dict[int, str] = {}  # By the id of a constraint's value, since thousands of prompts may share one.
    for index, prompt in enumerate(batch.prompts):
        params = batch.pick("sampling_params", index)
        where = "sampling_params" if shared else f"sampling_params[{index}]"
        if items and params.n != items[0].params.n:
            raise RequestError(f"must be the same for every prompt: {items[0].params.n}, not {params.n}", f"{where}.n")
        if items and shared:
            constraint, constraint_param = items[0].constraint, items[0].constraint_param
        else:
            constraint, constraint_param = _constraint(request, params, where, options, texts)
        salts = (_salt(batch, "cache_salt", index), _salt(batch, "extra_key", index))
        images = _images(request, batch, index)
        if request.messages is not None:
            prompt, images = _place_images(request.messages, images)
        item = Item(
            prompt=prompt,
            prompt_param=batch.prompt_param(index),
            params=params,
            params_param=where,
            constraint=constraint,
            constraint_param=constraint_param,
            source=batch.pick("source", index),
            prediction=batch.pick("prediction", index),
            return_fields=batch.pick("return_fields", index),
            logprobs=_logprobs(request, batch, index),
            processor=batch.pick("custom_logit_processor", index) or None,
            adapter=batch.pick("lora_path", index) or None,
            images=tuple(images),
            cache_salt=json.dumps(salts) if any(salts) else "",
            add_special_tokens=request.add_special_tokens is not False,
        )
        _check_needs_constraint(item)
        items.append(item)
    return items


def constraint_text(value: Any, param: str) -> str:
    """A schema or tag as JSON text, with its keys in the caller's order."""
    if outweighs(value, _QUICK_CHARS, _VALUE_CHARS):
        if outweighs(value, MAX_CONSTRAINT_CHARS, _VALUE_CHARS):
            raise RequestError(f"is larger than the limit of {MAX_CONSTRAINT_CHARS} characters", param)
        if isinstance(value, dict | list):
            with suppress(TypeError, ValueError, RecursionError):  # `json_text` says what is wrong.
                return "".join(json.JSONEncoder(allow_nan=False).iterencode(value))  # In Python, so it shares the GIL.
    try:
        return json_text(value)
    except GrammarError as error:
        raise RequestError(error.cause, param) from None


def _constraint(
    request: GenerateRequest, params: SamplingParams, where: str, options: GenerateOptions, texts: dict[int, str]
) -> tuple[Constraint | None, str]:
    places = [(f"{where}.{kind}", kind, getattr(params, kind)) for kind in CONSTRAINT_FIELDS]
    places += [(kind, kind, getattr(request, kind)) for kind in ("json_schema", "structural_tag")]
    given = [place for place in places if place[2] is not None and place[2] != ""]
    names = [options.constraint_param] * (options.constraint is not None) + [place[0] for place in given]
    if len(names) > 1:
        raise RequestError(f"only one constraint may be given, but {names[0]} is set too", names[1])
    if not given:
        return options.constraint, options.constraint_param
    param, kind, value = given[0]
    text = texts[id(value)] = texts.get(id(value)) or constraint_text(value, param)
    if kind in ("regex", "ebnf"):
        return Constraint(kind, text), param
    return Constraint(kind, text, params.whitespace, params.key_order, params.extra_keys), param


def _salt(batch: Batch, name: str, index: int) -> str:
    salt = batch.pick(name, index) or ""
    if len(salt) > MAX_SALT_CHARS:
        raise RequestError(f"has {len(salt)} characters; at most {MAX_SALT_CHARS} are allowed", name)
    return salt


def _logprobs(request: GenerateRequest, batch: Batch, index: int) -> LogprobOptions | None:
    top, start = batch.pick("top_logprobs_num", index), batch.pick("logprob_start_len", index)
    chosen: Any = request.token_ids_logprob
    if chosen and not isinstance(chosen[0], int):
        chosen = batch.pick("token_ids_logprob", index)
    return LogprobOptions(top, tuple(chosen or ()), start) if batch.pick("return_logprob", index) else None


def _images(request: GenerateRequest, batch: Batch, index: int) -> list[tuple[str, str]]:
    images: Any = request.image_data
    several_for_one = not batch.is_batch and isinstance(images, list) and all(isinstance(one, str) for one in images)
    if not several_for_one:
        images = batch.pick("image_data", index)
    param = f"image_data[{index}]" if isinstance(request.image_data, list) and not several_for_one else "image_data"
    if not isinstance(images, list):
        return [(images, param)] if images else []
    return [(image, f"{param}[{number}]") for number, image in enumerate(images)]


def _place_images(messages: list[Message], loose: list[tuple[str, str]]) -> tuple[list[Message], list[tuple[str, str]]]:
    """The conversation's images in order. Those of `image_data` that no part stands for open the last user turn."""
    parts = [
        (part, f"messages[{turn}].content[{number}]")
        for turn, message in enumerate(messages)
        if isinstance(message.content, list)
        for number, part in enumerate(message.content)
        if isinstance(part, ImagePart)
    ]
    vacant = sum(part.source is None for part, _ in parts)
    users = [turn for turn, message in enumerate(messages) if message.role == "user"]
    if loose and users and not parts:
        last = messages[users[-1]]
        opened = last.model_copy(update={"content": [ImagePart(type="image")] * len(loose) + last.parts()})
        return [opened if message is last else message for message in messages], loose
    if vacant != len(loose):
        raise RequestError(f"has {len(loose)} images, but the messages have places for {vacant}", "image_data")
    unplaced = iter(loose)
    return messages, [next(unplaced) if part.source is None else (part.source, param) for part, param in parts]


def _check_needs_constraint(item: Item) -> None:
    if item.constraint is not None:
        return
    cause = "needs a constraint: json_schema, regex, ebnf or structural_tag"
    if item.return_fields:
        raise RequestError(cause, "return_fields")
    if item.params.finish_within_budget:
        raise RequestError(cause, f"{item.params_param}.finish_within_budget")
