"""/tokenize and /detokenize."""

from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.intake.prepare import check_token_ids
from structgen.engine.intake.prompts import PromptEncoder, check_length
from structgen.engine.intake.thoughts import native_chat
from structgen.engine.ipc.messages import CoreInfo
from structgen.engine.wire.requests import ChatOptions, DetokenizeRequest, TokenizeRequest


def tokenize(request: TokenizeRequest, encoder: PromptEncoder, info: CoreInfo, max_chars: int) -> dict[str, Any]:
    """The tokens that /generate would make of the same input. One longer than the context is counted too."""
    prompt, messages = request.prompt, request.messages
    param = request.chosen_field()
    if messages is not None:
        chat = native_chat(encoder.template, ChatOptions(template_kwargs=request.chat_template_kwargs))
        rendered = check_length(encoder.render(messages, chat, max_chars), max_chars, param)
        rows = [encoder.encode_chat(messages, chat, rendered)]
    elif request.chat_template_kwargs:
        raise RequestError("needs messages", "chat_template_kwargs")
    else:
        texts = [check_length(text, max_chars, param) for text in request.prompts]
        if (total := sum(map(len, texts))) > max_chars:
            raise RequestError(f"has {total} characters in all; --max-prompt-chars allows {max_chars}", param)
        rows = [encoder.encode(text, add_special_tokens=request.add_special_tokens) for text in texts]
    tokens, count = (rows, list(map(len, rows))) if isinstance(prompt, list) else (rows[0], len(rows[0]))
    return {"tokens": tokens, "count": count, "max_model_len": info.context_length}


def detokenize(
    request: DetokenizeRequest, encoder: PromptEncoder, info: CoreInfo, max_chars: int = 8_000_000
) -> dict[str, Any]:
    """The tokenizer's own decoding, which undoes `tokenize`."""
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    rows: Any = request.tokens if is_batch else [request.tokens]
    for row in rows:
        check_token_ids(row, info.vocab_size, "tokens")
    may_be_long = sum(map(len, rows)) * encoder.max_token_chars > max_chars
    if may_be_long and (total := sum(map(encoder.spelling_chars, rows))) > max_chars:
        raise RequestError(f"spell about {total} characters; --max-prompt-chars allows {max_chars}", "tokens")
    texts = [encoder.decode(row, skip_special_tokens=request.skip_special_tokens) for row in rows]
    return {"text": texts if is_batch else texts[0]}
