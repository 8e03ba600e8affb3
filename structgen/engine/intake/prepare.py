"""Checking a prompt against the loaded model, and turning it into specs for the core."""

import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError
from structgen.engine.inflight.stops.buffer import StopSet, StopSets
from structgen.engine.inflight.stops.nfa import StopPatternError
from structgen.engine.intake.images import read_image
from structgen.engine.intake.prompts import PromptEncoder, TooLongError, check_length
from structgen.engine.intake.split import Item
from structgen.engine.intake.thoughts import ThoughtPlan, ThoughtPlanner
from structgen.engine.ipc.messages import CoreInfo, SampleSpec, Sampling
from structgen.engine.wire.requests import ChatOptions, GenerateOptions
from structgen.engine.wire.validation import quote
from structgen.models.images import PromptImage
from structgen_grammars import Lowered

DEFAULT_NEW_TOKENS = 128
TOKEN_BYTES = 80  # An int in a list, in the front end and again in the core.
_PREDICTION_CHARS = 1 << 17
_SLICE_IDS = 1 << 16
_TIGHT_TOKENS = 16  # A limit below this may have been counted to the token.
_NO_WORDS = re.compile(r"\d|\\[dpu]|[^\x00-\x7f]|integer|number")  # Before these a space is a token of its own.
_TOO_LONG = {"code_name": "context_length_exceeded"}  # OpenAI's, on which clients shorten a conversation.


@dataclass(slots=True)
class PreparedPrompt:
    """An item that has passed every check. Its samples share it."""

    item: Item
    prompt_ids: list[int]
    max_new_tokens: int = 0
    dropped_tokens: int = 0  # Cut from the prompt's end by `allow_auto_truncate`.
    stops: StopSet | None = None
    images: tuple[PromptImage, ...] = ()
    lowered: Lowered | None = None
    prediction: str | None = None  # As much of the item's as drafts search.
    thought: ThoughtPlan | None = None

    def spec(self, core_id: str, seed: int, streams: bool) -> SampleSpec:
        """The core's spec for one sample."""
        item, params = self.item, self.item.params
        sampling = Sampling(
            max_new_tokens=self.max_new_tokens,
            seed=seed,
            temperature=params.temperature,
            top_k=params.top_k if params.top_k < 2**31 else -1,
            top_p=params.top_p,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            min_new_tokens=min(params.min_new_tokens, self.max_new_tokens),
            stop_token_ids=params.stop_token_set,
            ignore_eos=params.ignore_eos,
            logit_bias=params.bias_by_id,
            processor=item.processor,
            custom_params=params.custom_params,
        )
        return SampleSpec(
            id=core_id,
            prompt_ids=self.prompt_ids,
            sampling=sampling,
            constraint=self.lowered,
            source=self.source,
            prediction=self.prediction,
            finish_within_budget=params.finish_within_budget,
            logprobs=item.logprobs,
            confidence=item.return_fields,
            cache_salt=item.cache_salt,
            adapter=item.adapter,
            images=self.images,
            each_step=streams or self.stops is not None,
            thought=self.thought.spec(self.max_new_tokens, params.finish_within_budget) if self.thought else None,
        )

    @property
    def source(self) -> str | None:
        """The request's source, if the constraint takes anything from it."""
        return self.item.source if self.lowered is not None and self.lowered.needs_source else None

    @property
    def num_alternatives(self) -> int:
        """The most logprobs that the samples could report beside those of their own output tokens."""
        return self.num_prompt_alternatives + self.item.params.n * self.max_new_tokens * self.alternatives_a_token

    @property
    def num_prompt_alternatives(self) -> int:
        """A scored position takes the memory of eight alternatives, even if it has none."""
        options = self.item.logprobs
        if options is None or options.prompt_start < 0:
            return 0
        return self.item.params.n * (len(self.prompt_ids) - options.prompt_start) * max(8, self.alternatives_a_token)

    @property
    def alternatives_a_token(self) -> int:
        options = self.item.logprobs
        return 0 if options is None else options.top + len(options.token_ids)

    @property
    def core_may_refuse(self) -> bool:
        """Only the core can tell that a budget is too small, or that a source offers no verbatim value."""
        return self.source is not None or self.item.params.finish_within_budget


def sample_seed(seed: int, sample: int) -> int:
    """Sample 0 has the request's seed. The others' are hashed, so that seeds 1 and 2 share no sample."""
    if sample == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed}:{sample}".encode(), digest_size=8).digest(), signed=True)


def check_token_ids(ids: Iterable[int], vocab_size: int, param: str) -> None:
    """Refuse ids that the model or the tokenizer lacks."""
    rest = iter(ids)
    while (largest := max(itertools.islice(rest, _SLICE_IDS), default=None)) is not None:
        if largest >= vocab_size:
            raise RequestError(f"the token id {quote(largest)} is outside the vocabulary of {vocab_size}", param)


class Preparer:
    """Does the slow part of admission, on any thread."""

    def __init__(self, config: EngineConfig, info: CoreInfo, encoder: PromptEncoder) -> None:
        self._config = config
        self._info = info
        self._encoder = encoder

    def prepare(self, items: list[Item], options: GenerateOptions) -> list[PreparedPrompt]:
        """Prompts without their grammars, which are compiled elsewhere."""
        prompts: list[PreparedPrompt] = []
        stop_sets = StopSets(self._config.max_stop_work)
        for item in items:
            self._check(item)
        preferred = self._config.preferred_sampling_params.get("thinking_token_budget")
        planner = ThoughtPlanner(self._encoder, options, preferred)
        for prepared in self._prepare_each(items, planner):
            item = prepared.item
            self._set_limit(prepared)
            if item.prediction and not self._config.disable_drafts:
                same = prompts and prompts[0].item.prediction is item.prediction
                prepared.prediction = prompts[0].prediction if same else item.prediction[:_PREDICTION_CHARS]
            if prompts and prompts[0].item.params is item.params:
                prepared.stops = prompts[0].stops
            else:
                self._check_params(item)
                prepared.stops = _stop_set(item, stop_sets)
            prompts.append(prepared)
        wanted, most = sum(prepared.num_alternatives for prepared in prompts), self._config.max_logprob_alternatives
        if wanted > most:
            cause = f"the request could give {wanted} alternatives; --max-logprob-alternatives allows {most}"
            raise RequestError(f"{cause}. Ask for fewer, or lower the token limit", "top_logprobs_num")
        return prompts

    def prepare_embeddings(self, items: list[Item]) -> list[PreparedPrompt]:
        """Prompts that are to get no output."""
        return list(self._prepare_each(items, ThoughtPlanner(self._encoder, GenerateOptions(), None)))

    def _prepare_each(self, items: list[Item], planner: ThoughtPlanner) -> Iterator[PreparedPrompt]:
        """A batch that could never be admitted is not tokenized to its end."""
        most, num_tokens = self._config.max_inflight_bytes, 0
        for item in items:
            prepared = self._prepare_prompt(item, planner)
            num_tokens += len(prepared.prompt_ids)
            if num_tokens * TOKEN_BYTES > most:
                cause = f"the request's prompts have over {most // TOKEN_BYTES} tokens"
                raise RequestError(f"{cause}; --max-inflight-bytes allows {most}. Send fewer at a time")
            yield prepared

    def _prepare_prompt(self, item: Item, planner: ThoughtPlanner) -> PreparedPrompt:
        if item.images and self._encoder.images is None:
            raise RequestError("this model does not take images", item.images[0][1])
        chat = planner.chat_for(item)
        ids, text = self._tokenize(item, chat)
        prepared = PreparedPrompt(item, ids, thought=planner.plan_for(item, chat, text))
        if self._is_spaced(prepared, chat) and item.constraint:
            prepared.item = replace(item, constraint=replace(item.constraint, space_first=True))
        if not prepared.prompt_ids:
            raise RequestError("must not be empty", item.prompt_param)
        check_token_ids(prepared.prompt_ids, self._info.vocab_size, item.prompt_param)
        if item.images:
            self._add_images(prepared)
        self._fit(prepared, self._info.context_length - (item.params.max_new_tokens != 0))
        return prepared

    def _is_spaced(self, prepared: PreparedPrompt, chat: ChatOptions) -> bool:
        """Whether the model would begin with a token such as "▁yes". A tag may begin with a marker, which has none."""
        constraint = prepared.item.constraint
        if constraint is None or constraint.kind == "structural_tag" or constraint.after or prepared.thought:
            return False
        is_new_turn = prepared.item.prompt_param == "messages" and not chat.continue_final_message
        if not is_new_turn or chat.is_tuned or prepared.prompt_ids[-1:] != [self._encoder.template.spaced_after]:
            return False
        is_tight = (prepared.item.params.max_new_tokens or _TIGHT_TOKENS) < _TIGHT_TOKENS
        return not (is_tight and _NO_WORDS.search(constraint.text))

    def _tokenize(self, item: Item, chat: ChatOptions) -> tuple[list[int], str]:
        """The prompt's ids, and its text if it has one."""
        prompt: Any = item.prompt
        if item.prompt_param.startswith("input_ids"):
            return prompt, ""
        text = prompt if isinstance(prompt, str) else self._encoder.render(prompt, chat, self._config.max_prompt_chars)
        check_length(text, self._config.max_prompt_chars, item.prompt_param)
        context = self._info.context_length
        most = sys.maxsize if self._config.allow_auto_truncate else context
        with suppress(TooLongError):
            if len(text) <= most * self._encoder.max_token_chars:
                if text is prompt:
                    return self._encoder.encode(text, add_special_tokens=item.add_special_tokens, most=most), text
                return self._encoder.encode_chat(prompt, chat, text, most, item.cache_salt), text
        cause = f"the prompt has {len(text)} characters, too many for the context length of {context} tokens"
        raise RequestError(cause, item.prompt_param, details=_TOO_LONG)

    def _add_images(self, prepared: PreparedPrompt) -> None:
        """One at a time, so that only one is held decoded, and none is read once the context is full."""
        assert self._encoder.images is not None
        pictures, num_tokens, context = [], 0, self._info.context_length
        for source, param in prepared.item.images:
            try:
                pictures.append(self._encoder.images.process(read_image(source, self._config)))
            except ValueError as error:
                raise RequestError(str(error), param) from None
            num_tokens += len(pictures[-1].run.ids)
            if num_tokens > context:
                cause = f"the images up to this one take {num_tokens} tokens, over the context length of {context}"
                raise RequestError(f"{cause}. Send fewer or smaller ones", param, details=_TOO_LONG)
        ids, placeholder = prepared.prompt_ids, self._encoder.images.placeholder_id
        if placeholder not in ids:
            start = int(ids[0] == self._encoder.tokenizer.bos_token_id)
            ids = ids[:start] + [placeholder] * len(pictures) + ids[start:]
        try:
            prepared.prompt_ids, prepared.images = self._encoder.images.expand(ids, pictures)
        except ValueError as error:
            raise RequestError(str(error), prepared.item.prompt_param) from None

    def _fit(self, prepared: PreparedPrompt, most: int) -> None:
        length = len(prepared.prompt_ids)
        if length <= most:
            return
        if not self._config.allow_auto_truncate or prepared.images:
            context = self._info.context_length
            fault = "is over" if length > context else "leaves no room for output in"
            cause = f"the prompt has {length} tokens, which {fault} the context length of {context}"
            if prepared.images:
                cause += f"; its images take {sum(len(image.positions) for image in prepared.images)}"
            raise RequestError(cause, prepared.item.prompt_param, details=_TOO_LONG)
        # An encoder was trained with its closing token, so that one stays.
        closed = self._config.is_embedding and prepared.prompt_ids[-1] in self._encoder.tokenizer.all_special_ids
        closing = prepared.prompt_ids[-1:] if closed else []
        prepared.prompt_ids = prepared.prompt_ids[: most - len(closing)] + closing
        prepared.dropped_tokens = length - most

    def _set_limit(self, prepared: PreparedPrompt) -> None:
        item, length = prepared.item, len(prepared.prompt_ids)
        room = self._info.context_length - length
        wanted = self._wanted_tokens(item, room, (prepared.thought and prepared.thought.budget) or 0)
        if wanted > room and not self._config.allow_auto_truncate:
            cause = f"{quote(wanted)} plus the prompt's {length} tokens is over the context length of {length + room}"
            raise RequestError(cause, f"{item.params_param}.max_new_tokens", details=_TOO_LONG)
        if item.params.min_new_tokens > wanted:
            cause = f"must be at most max_new_tokens ({wanted}), got {quote(item.params.min_new_tokens)}"
            raise RequestError(cause, f"{item.params_param}.min_new_tokens")
        if item.logprobs and item.logprobs.prompt_start > length:
            cause = f"{quote(item.logprobs.prompt_start)} is past the end of the prompt, which has {length} tokens"
            raise RequestError(cause, "logprob_start_len")
        prepared.max_new_tokens = min(wanted, room)

    def _wanted_tokens(self, item: Item, room: int, thought_tokens: int) -> int:
        params = item.params
        if params.max_new_tokens is not None:
            return params.max_new_tokens
        if "max_new_tokens" in params.model_fields_set or params.use_remaining_context:
            return room
        answer_tokens = self._config.max_constrained_tokens if item.constraint else DEFAULT_NEW_TOKENS
        return min(room, thought_tokens + answer_tokens)

    def _check_params(self, item: Item) -> None:
        check_token_ids(item.params.stop_token_set, self._info.vocab_size, f"{item.params_param}.stop_token_ids")
        check_token_ids(item.params.bias_by_id, self._info.vocab_size, f"{item.params_param}.logit_bias")

    def _check(self, item: Item) -> None:
        config, vocab_size, where = self._config, self._info.vocab_size, item.params_param
        check_token_ids(item.logprobs.token_ids if item.logprobs else (), vocab_size, "token_ids_logprob")
        _check_name(item.processor, config.logit_processors, "custom_logit_processor", "--logit-processors")
        _check_name(item.adapter, config.lora_paths, "lora_path", "--lora-paths")
        flexible = item.constraint is not None and item.constraint.whitespace == "flexible"
        if flexible and config.constrained_json_disable_any_whitespace:
            cause = "flexible whitespace is turned off by --constrained-json-disable-any-whitespace"
            raise RequestError(cause, f"{where}.whitespace")


def _check_name(name: str | None, known: Iterable[str], param: str, flag: str) -> None:
    if name is not None and name not in known:
        raise RequestError(f"{quote(name)} is not among the names given to {flag}: {', '.join(known) or 'none'}", param)


def _stop_set(item: Item, stop_sets: StopSets) -> StopSet | None:
    params = item.params
    strings, patterns = ([s for s in ([v] if isinstance(v, str) else v) if s] for v in (params.stop, params.stop_regex))
    if not strings and not patterns:
        return None
    try:
        return stop_sets.get(tuple(strings), tuple(patterns))
    except StopPatternError as error:
        raise RequestError(str(error), f"{item.params_param}.{error.param}") from None
