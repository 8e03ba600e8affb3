"""Finding out whether a model guesses, and what it says of a schema's choices when it has nothing to go by.

Small models fill in a field that the text lacks, and lean to the first option of a list. The measures against that
would get in the way of a model that does neither, so each model is first put to a short test.
"""

from __future__ import annotations

import json
from typing import Any

from structgen.client.errors import AuthenticationError, RequestError
from structgen.client.extract.odds import ASK_FOR_ODDS, Odds
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot
from structgen.client.http.protocol import Api, Json
from structgen.client.http.steps import Flow

TEST_TEXT = "The parcel for Ines left the depot by rail."
_TEST_FIELDS = {
    "size": {"enum": ["large", "medium", "small", None]},
    "sender": {"type": ["string", "null"], "maxLength": 12},
    "insured": {"type": ["boolean", "null"]},
}
_TEST_SCHEMA = {"type": "object", "properties": _TEST_FIELDS, "required": list(_TEST_FIELDS)}
_SURE = 0.9
EMPTY_TEXT = "There is nothing more to say about it."

Leanings = dict[str, dict[Any, float]]  # For a top-level field's pointer, the probability of each option.


def guesses(api: Api, lora_path: str | None) -> Flow[bool]:
    """Whether the model fails to be sure of null for three fields that a text does not mention."""
    reply = yield from _ask(api, Prompt(Schema(_TEST_SCHEMA)).messages(TEST_TEXT), _TEST_SCHEMA, lora_path, {})
    return any(
        reply["text"][slice(*report["span"])] != "null" or report["confidence"] < _SURE
        for report in reply["meta_info"].get("fields") or ()
        if report["pointer"][1:] in _TEST_FIELDS
    )


def leanings(api: Api, root: Slot, prompt: Prompt, lora_path: str | None) -> Flow[Leanings]:
    """The odds of each top-level choice for a text that says nothing."""
    choices: dict[str, Node] = {name: {"enum": slot.options} for name, slot in root.members.items() if slot.options}
    schema = {"type": "object", "properties": choices, "required": list(choices)}
    if not (choices or root.options):
        return {}
    reply = yield from _ask(
        api, prompt.messages(EMPTY_TEXT), schema if choices else {"enum": root.options}, lora_path, ASK_FOR_ODDS
    )
    odds, reports = Odds(reply), reply["meta_info"].get("fields") or ()
    options = [node["enum"] for node in choices.values()] or [root.options]
    return {report["pointer"]: odds.of(report["span"], own) for report, own in zip(reports, options, strict=False)}


def _ask(api: Api, messages: list[Json], schema: Node, lora_path: str | None, more: Json) -> Flow[Json]:
    parameters = {"temperature": 0, "json_schema": json.loads(json.dumps(schema))}
    body = {"messages": messages, "sampling_params": parameters, "return_fields": True, **more}
    try:
        reply = yield from api.generate_once(body | ({"lora_path": lora_path} if lora_path else {}))
    except AuthenticationError:
        raise
    except RequestError:  # The document's own request will say what is wrong, if anything is wrong for it.
        reply = None
    is_reply = isinstance(reply, dict) and {"text", "meta_info"} <= reply.keys()
    return reply if is_reply else {"text": "", "meta_info": {}}
