"""What the front end loads while the core loads the model."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from structgen.engine.config import EngineConfig
from structgen.engine.errors import ConfigError, RequestError
from structgen.engine.intake.chat_template import check_variables, read_chat_template
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.ipc.messages import CoreInfo
from structgen.engine.rehearsal import rehearse_masks
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS, SamplingParams
from structgen.engine.wire.validation import parse
from structgen.models.errors import ModelError
from structgen.models.hub import described_in
from structgen.models.images import load_image_encoder
from structgen.models.tokenizer import load_tokenizer
from structgen_grammars import GrammarCompiler

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def check_config(config: EngineConfig) -> None:
    """Raise a ConfigError now for what would otherwise fail after the model has loaded, or on every request."""
    if config.chat_template is not None:
        read_chat_template(config.chat_template)
    if config.allowed_media_dir is not None and not Path(config.allowed_media_dir).is_dir():
        raise ConfigError(f"allowed_media_dir: {config.allowed_media_dir} is not a folder")
    try:
        parse(SamplingParams, config.preferred_sampling_params)
    except RequestError as error:
        raise ConfigError(f"preferred_sampling_params.{error}") from None
    try:
        check_variables(config.default_chat_template_kwargs, "default_chat_template_kwargs")
    except RequestError as error:
        raise ConfigError(str(error)) from None
    for name in config.preferred_sampling_params.keys() & CONSTRAINT_FIELDS:
        raise ConfigError(f"preferred_sampling_params.{name}: a constraint belongs in the request")


def load_encoder(config: EngineConfig) -> PromptEncoder:
    """The tokenizer, its chat template and any image processor."""
    origin: dict[str, Any] = {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
    tokenizer = load_tokenizer(config.tokenizer_path or config.model_path, **origin)
    template = None if config.chat_template is None else read_chat_template(config.chat_template)
    images = load_image_encoder(config.model_path, tokenizer, config.max_image_tokens, **origin)
    variables = config.default_chat_template_kwargs
    return PromptEncoder(tokenizer, template, images, variables=variables, reasoning_parser=config.reasoning_parser)


def load_compiler(config: EngineConfig, info: CoreInfo) -> GrammarCompiler | None:
    """A compiler for the core's vocabulary, if the model generates."""
    if info.vocabulary is None:
        return None
    try:
        return GrammarCompiler(info.vocabulary, backend=config.grammar_backend, cache_dir=config.grammar_cache_dir)
    except (ValueError, OSError) as error:
        raise ModelError(f"grammars cannot be compiled for {config.model_path}: {error}") from error


def rehearse(encoder: PromptEncoder, compiler: GrammarCompiler) -> None:
    """Compile the chat template, and load what the final checks need."""
    with suppress(RequestError):  # The model has no template, or one that wants more of a conversation.
        encoder.render([Message(role="user", content="Hello")], ChatOptions())
    rehearse_masks(compiler)


def read_sampling_defaults(config: EngineConfig) -> dict[str, Any]:
    """The valid sampling parameters in the model's generation_config.json, if it has one."""
    from transformers import GenerationConfig

    try:
        folder = described_in(config.model_path, config.revision)
        saved = GenerationConfig.from_pretrained(folder, revision=config.revision).to_diff_dict()
    except (OSError, ValueError):
        return {}
    return {name: saved[name] for name in _MODEL_DEFAULTS if name in saved and _is_valid(name, saved[name])}


def _is_valid(name: str, value: Any) -> bool:
    try:
        parse(SamplingParams, {name: value})
    except RequestError:
        return False
    return value is not None
