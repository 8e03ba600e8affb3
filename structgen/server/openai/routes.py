"""The routes under /v1 that follow OpenAI's protocol, with the busiest first."""

from fastapi import APIRouter, Request, Response

from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import quote
from structgen.server.openai import replies, requests
from structgen.server.openai.chat import chat_completions
from structgen.server.openai.completions import completions
from structgen.server.openai.embeddings import embeddings
from structgen.server.openai.responses.reply import ResponseObject
from structgen.server.openai.responses.request import ResponsesRequest
from structgen.server.openai.responses.route import create_response
from structgen.server.openai.served_model import served_model
from structgen.server.openapi import documented
from structgen.server.responses import JsonReply

_CHAT_EXAMPLE = {
    "messages": [{"role": "user", "content": "Is the sea salty?"}],
    "structured_outputs": {"choice": ["Yes", "No"]},
}
_CHAT = documented(requests.ChatRequest, replies.ChatCompletion, streams=True, example=_CHAT_EXAMPLE)
_RESPONSE_EXAMPLE = {"input": "Is the sea salty? Answer in JSON.", "text": {"format": {"type": "json_object"}}}
_RESPONSE = documented(ResponsesRequest, ResponseObject, streams=True, example=_RESPONSE_EXAMPLE)
_COMPLETION = documented(requests.CompletionRequest, replies.Completion, streams=True)

router = APIRouter(prefix="/v1", default_response_class=Response)
router.post("/chat/completions", openapi_extra=_CHAT)(chat_completions)
router.post("/responses", openapi_extra=_RESPONSE)(create_response)
router.post("/completions", openapi_extra=_COMPLETION)(completions)
router.post("/embeddings", openapi_extra=documented(requests.EmbeddingRequest, replies.EmbeddingList))(embeddings)


@router.get("/models", openapi_extra=documented(gives=replies.ModelList))
async def list_models(request: Request) -> Response:
    """The served model, then its adapters."""
    return JsonReply({"object": "list", "data": (await served_model(request)).cards()})


@router.get("/models/{model:path}", openapi_extra=documented(gives=replies.ModelCard))
async def retrieve_model(request: Request, model: str) -> Response:
    """One entry of /v1/models."""
    served = await served_model(request)
    for card in served.cards():
        if model == card["id"] or (card["parent"] and model == f"{card['parent']}:{card['id']}"):
            return JsonReply(card)
    cause = f"{quote(model)} is not served here; /v1/models lists what is"
    raise RequestError(cause, "model", 404, {"code": "model_not_found"})
