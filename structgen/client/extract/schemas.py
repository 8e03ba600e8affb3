"""A caller's schema: its JSON form, and how output under it becomes a value."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from jsonpointer import JsonPointerException, resolve_pointer

from structgen.client.errors import InputError, InvalidOutputError


class Schema:
    """A JSON schema as a dict or as text, or a type that Pydantic can validate."""

    def __init__(self, schema: Any) -> None:
        self._adapter = None
        try:
            if isinstance(schema, str):
                schema = json.loads(schema)
            elif not isinstance(schema, Mapping):
                from pydantic import TypeAdapter

                self._adapter = TypeAdapter(schema)
                schema = self._adapter.json_schema()
            self.text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
        except Exception as error:  # Pydantic's errors for a type that it cannot describe share no base.
            raise InputError(f"the schema must be a JSON schema or a Pydantic class: {error}") from error
        self.json: dict[str, Any] = json.loads(self.text)
        self.is_verbatim = '"x-verbatim": true' in self.text or '"x-verbatim": "words"' in self.text

    def marked(self) -> dict[str, Any]:
        """A copy of the JSON form, in which a class's Decimals, times and durations say what they are."""
        if self._adapter is None:
            return json.loads(self.text)
        from structgen.client.extract.convert.pydantic_kinds import KindMarker

        return json.loads(json.dumps(self._adapter.json_schema(schema_generator=KindMarker)))

    def parse(self, text: str) -> Any:
        """The value of an output, after the class's validators have passed it."""
        try:
            return json.loads(text) if self._adapter is None else self._adapter.validate_json(text)
        except Exception as error:  # Pydantic lets a validator's KeyError or TypeError through.
            raise InvalidOutputError(_message_of(error), text=text) from error

    def violation(self, data: Any) -> tuple[list[str | int], str] | None:
        """The path and message of the first way in which data breaks the schema. Unlike `errors`, it is never slow."""
        import jsonschema_rs

        if not self._validator or self._validator.is_valid(data):
            return None
        with suppress(ValueError, jsonschema_rs.ReferencingError):  # A `$ref` may lead into a union that was moved.
            terse = json.loads(self.text, object_hook=_with_terse_unions)
            try:
                jsonschema_rs.validator_for(terse, retriever=_refuse_to_fetch).validate(data)
            except jsonschema_rs.ValidationError as error:
                if error.schema_path[-1:] != ["not"]:
                    return error.instance_path, error.message
                return error.instance_path, "it has none of the forms that the schema allows there"
        return [], "it has none of the forms that the schema allows"

    def errors(self, data: Any) -> list[Any]:
        """Each way in which data breaks the JSON schema, as the validator reports it.

        The server tolerates some schemas that the validator does not, and against those nothing is a violation.
        """
        # Listing errors visits a shared `$ref` once for each way to it, which `is_valid` does not.
        return [] if not self._validator or self._validator.is_valid(data) else list(self._validator.iter_errors(data))

    def resolve(self, node: Any) -> dict[str, Any]:
        """A subschema with its local `$ref`s followed. Keywords beside a `$ref` win."""
        node, followed = dict(node) if isinstance(node, dict) else {}, set()
        while isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            del node["$ref"]
            with suppress(JsonPointerException):  # The server reports a reference that leads nowhere.
                target = resolve_pointer(self.json, unquote(reference.removeprefix("#")))
                node = {**target, **node} if isinstance(target, dict) else node
        return node

    @cached_property
    def _validator(self) -> Any:
        import jsonschema_rs

        try:
            return jsonschema_rs.validator_for(self.json, retriever=_refuse_to_fetch)
        except (ValueError, jsonschema_rs.ReferencingError):
            return None


def plain_data(value: Any) -> Any:
    """A value as JSON data, whether it is that already or holds Pydantic objects."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, by_alias=True, inf_nan_mode="null")


def _with_terse_unions(node: dict[str, Any]) -> dict[str, Any]:
    """A union's error lists those of every branch, once for each way to a `$ref`. Under two `not`s it lists none."""
    for key in ("anyOf", "oneOf"):
        if isinstance(node.get(key), list) and isinstance(node.setdefault("allOf", []), list):
            node["allOf"].append({"not": {"not": {key: node.pop(key)}}})
    return node


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"{uri} is not fetched")


def _message_of(error: Exception) -> str:
    """Pydantic's findings without its links and echoes of the input, since the model reads this too."""
    if not hasattr(error, "errors"):
        return f"{type(error).__name__}: {error}"
    findings = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()]
    return "; ".join(f"{place}: {message}" if place else message for place, message in findings)
