"""The routes under /v1 that follow OpenAI's protocol."""

import logging
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import quote
from structgen.server.exchange import exchange_of
from structgen.server.openai import replies, requests
from structgen.server.openai.chat import answer_chat
from structgen.server.openai.completions import answer_completion
from structgen.server.openai.embeddings import answer_embeddings
from structgen.server.openai.served_model import ServedModel
from structgen.server.openapi import documented
from structgen.server.responses import EventStream, JsonReply

logger = logging.getLogger(__name__)

_CHAT_EXAMPLE = {
    "messages": [{"role": "user", "content": "Is the sea salty?"}],
    "structured_outputs": {"choice": ["Yes", "No"]},
}


async def chat_completions(request: Request) -> Response:
    """Answer a conversation, with text, constrained output or tool calls."""
    return _response(await answer_chat(exchange_of(request), await _served_model(request)))


async def completions(request: Request) -> Response:
    """Continue a raw prompt, or a batch of them."""
    return _response(await answer_completion(exchange_of(request), await _served_model(request)))


async def embeddings(request: Request) -> Response:
    """Embed texts. The server must have been started with --is-embedding."""
    return JsonReply(await answer_embeddings(exchange_of(request), await _served_model(request)))


async def list_models(request: Request) -> Response:
    """The served model, then its adapters."""
    return JsonReply({"object": "list", "data": (await _served_model(request)).cards()})


async def retrieve_model(request: Request, model: str) -> Response:
    """One entry of /v1/models."""
    served = await _served_model(request)
    for card in served.cards():
        if model == card["id"] or (card["parent"] and model == f"{card['parent']}:{card['id']}"):
            return JsonReply(card)
    cause = f"{quote(model)} is not served here; /v1/models lists what is"
    raise RequestError(cause, "model", 404, {"code": "model_not_found"})


def openai_router() -> APIRouter:
    """Every OpenAI route, with the busiest first."""
    router = APIRouter(prefix="/v1", default_response_class=Response)
    chat = documented(requests.ChatRequest, replies.ChatCompletion, streams=True, example=_CHAT_EXAMPLE)
    completion = documented(requests.CompletionRequest, replies.Completion, streams=True)
    embedding = documented(requests.EmbeddingRequest, replies.EmbeddingList)
    router.post("/chat/completions", openapi_extra=chat)(chat_completions)
    router.post("/completions", openapi_extra=completion)(completions)
    router.post("/embeddings", openapi_extra=embedding)(embeddings)
    router.get("/models", openapi_extra=documented(gives=replies.ModelList))(list_models)
    router.get("/models/{model:path}", openapi_extra=documented(gives=replies.ModelCard))(retrieve_model)
    return router


async def _served_model(request: Request) -> ServedModel:
    """The engine can be asked only once it has loaded, so the first request does it."""
    state = request.app.state
    if not hasattr(state, "served_model"):
        exchange = exchange_of(request)
        served = await ServedModel.ask(exchange.backend, exchange.config)
        if not hasattr(state, "served_model"):  # Another request may have asked meanwhile.
            state.served_model = served
            logger.info("%s", served.summary())
    return state.served_model


def _response(reply: dict[str, Any] | AsyncIterator[dict[str, Any]]) -> Response:
    return JsonReply(reply) if isinstance(reply, dict) else EventStream(reply)
