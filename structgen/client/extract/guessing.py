"""Finding out whether a model guesses, and what it says of a schema's choices when it has nothing to go by.

Small models fill in a field that the text lacks, and lean to the first option of a list. The measures against that
would get in the way of a model that does neither, so each model is first put to a short test.
"""

from __future__ import annotations

from typing import Any

from structgen.client.errors import AuthenticationError, RequestError
from structgen.client.extract.odds import ASK_FOR_ODDS, Odds
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, slotted
from structgen.client.extract.tree import Column, tree_of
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
_NULL_BIAS = -2.0
EMPTY_TEXT = "There is nothing more to say about it."

_DEEPEST = 3  # Levels of a record in which choices are looked for. A schema may be recursive.

Leanings = dict[Column, dict[Any, float]]  # The probability of each option.


def guesses(api: Api, request: Json) -> Flow[bool]:
    """Whether the model fails to be sure of null for three fields that a text does not mention."""
    reply = yield from _test(api, request)
    return any(
        reply["text"][slice(*report["span"])] != "null" or report["confidence"] < _SURE
        for report in reply["meta_info"].get("fields") or ()
        if report["pointer"][1:] in _TEST_FIELDS
    )


def bias_against_null(api: Api, request: Json) -> Flow[dict[str, float]]:
    """A `logit_bias` that makes a guessing model offer more values. A wrong one can be pruned, and a null cannot."""
    tops = (yield from _test(api, request))["meta_info"].get("output_top_logprobs") or ()
    return {str(token_id): _NULL_BIAS for top in tops for _, token_id, text in top if text == " null"}


def _test(api: Api, request: Json) -> Flow[Json]:
    return _ask(api, request, Prompt(Schema(_TEST_SCHEMA)).messages(TEST_TEXT), _TEST_SCHEMA)


def leanings(api: Api, request: Json, root: Slot, prompt: Prompt) -> Flow[Leanings]:
    """The odds of each choice for a text that says nothing."""
    if (schema := _choices_only(root, _DEEPEST)) is None:
        return {}
    reply = yield from _ask(api, request, prompt.messages(EMPTY_TEXT), schema)
    if not reply["meta_info"].get("valid"):
        return {}
    odds, tree = (
        Odds(reply, request.get("sampling_params", {})),
        tree_of(Result(text=reply["text"], fields=reply["meta_info"]["fields"]), (0, 0)),
    )
    return {
        column: odds.of(leaf.report["span"], slot.options) for column, slot, leaf in slotted(tree, root) if leaf.report
    }


def _choices_only(slot: Slot, depth: int) -> Node | None:
    """A schema of just the enums and booleans, with one item in each list of objects."""
    if slot.options:
        return {"enum": slot.options}
    if depth and slot.items and slot.item.members:
        item = _choices_only(slot.item, depth - 1)
        return item and {"type": "array", "items": item, "minItems": 1, "maxItems": 1}
    members = {
        name: node for name, inner in slot.members.items() if depth and (node := _choices_only(inner, depth - 1))
    }
    return {"type": "object", "properties": members, "required": list(members)} if members else None


def _ask(api: Api, request: Json, messages: list[Json], schema: Node) -> Flow[Json]:
    parameters = {**request.get("sampling_params", {}), "temperature": 0, "json_schema": schema}
    body = {**request, "messages": messages, "sampling_params": parameters, "return_fields": True, **ASK_FOR_ODDS}
    try:
        reply = yield from api.generate_once(body)
    except AuthenticationError:
        raise
    except RequestError:  # The document's own request will say what is wrong, if anything is wrong for it.
        reply = None
    is_reply = isinstance(reply, dict) and {"text", "meta_info"} <= reply.keys()
    return reply if is_reply else {"text": "", "meta_info": {}}
