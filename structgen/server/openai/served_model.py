"""What the OpenAI routes know of the model. None of it changes while the server runs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from structgen.engine.errors import RequestError
from structgen.engine.thinking.markers import Thinking
from structgen.engine.wire.validation import quote
from structgen.server.backend import Backend
from structgen.server.config import ServerConfig
from structgen.server.exchange import exchange_of
from structgen.server.openai.template_probe import TemplateSkills, probe_template

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """Names, sampling defaults, and how the model calls tools and thinks."""

    name: str
    created: int
    max_model_len: int
    adapters: tuple[str, ...]
    preferred_params: Mapping[str, Any]  # The engine applies these itself.
    chat_defaults: Mapping[str, Any]  # The model's own, where the operator prefers nothing else.
    allows_flexible: bool  # Whitespace in JSON.
    template: TemplateSkills
    thinking: Thinking | None
    strict_types: bool

    def summary(self) -> str:
        """What was found out about the chat template, for the log."""
        lister = "the chat template" if self.template.lists_tools or self.template.lists_system_tools else "the server"
        markers = f"ends at {self.thinking.closer}" if self.thinking else "is not expected"
        syntax = self.template.syntax.name
        return f"In chats, {lister} lists the tools, calls are in {syntax} syntax, and thinking {markers}."

    def cards(self) -> list[dict[str, Any]]:
        """The entries of /v1/models."""
        shared = {"object": "model", "created": self.created, "owned_by": "structgen"}
        parents = {name: None if name == self.name else self.name for name in (self.name, *self.adapters)}
        return [
            {"id": name, **shared, "parent": parent, "max_model_len": self.max_model_len}
            for name, parent in parents.items()
        ]

    def adapter_in(self, model: str) -> str | None:
        """The adapter that a request's `model` names. Any name serves for the base, even one like "llama3:8b"."""
        if model == self.name:
            return None
        named = [adapter for adapter in self.adapters if model == adapter or model.endswith(f":{adapter}")]
        if named:
            return max(named, key=len)
        if model.startswith(f"{self.name}:") or (self.adapters and ":" in model):
            loaded = ", ".join(self.adapters) or "none"
            raise RequestError(f"{quote(model.rpartition(':')[2])} is not among the loaded adapters: {loaded}", "model")
        return None


async def served_model(request: Request) -> ServedModel:
    """The engine can be asked only once it has loaded, so the first request does it. Raises UnavailableError before."""
    state = request.app.state
    if not hasattr(state, "served_model"):
        exchange = exchange_of(request)
        served = await _ask(exchange.backend, exchange.config)
        if not hasattr(state, "served_model"):  # Another request may have asked meanwhile.
            state.served_model = served
            logger.info("%s", served.summary())
    return state.served_model


async def _ask(backend: Backend, config: ServerConfig) -> ServedModel:
    info, profile = await backend.model_info(), await backend.chat_profile()
    settings = await backend.server_info()
    has_styles = settings["grammar_backend"] in ("auto", "llguidance")
    preferred = info["preferred_sampling_params"] or {}
    defaults = profile.sampling_defaults if config.sampling_defaults == "model" else {}
    return ServedModel(
        name=info["served_model_name"],
        created=int(time.time()),
        max_model_len=info["max_model_len"],
        adapters=tuple(info["lora_adapters"]),
        preferred_params=preferred,
        chat_defaults={name: value for name, value in defaults.items() if name not in preferred},
        allows_flexible=not settings["constrained_json_disable_any_whitespace"],
        template=await probe_template(backend, profile, config.tool_call_parser, has_styles=has_styles),
        thinking=profile.thinking,
        strict_types=config.strict_openai_types,
    )
