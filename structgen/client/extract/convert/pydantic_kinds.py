"""Pydantic's JSON schema says too little of some types, and too much of others. This generator marks them."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from structgen.client.extract.convert.kinds import KIND


class KindMarker(GenerateJsonSchema):
    """Adds `KIND` to Decimals, times, datetimes and timedeltas."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        number, *_ = super().decimal_schema(schema)["anyOf"]  # The other branch is a string, which could be any.
        return {**number, KIND: "decimal"}

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _with_zone(super().time_schema(schema), schema)

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _with_zone(super().datetime_schema(schema), schema)

    def timedelta_schema(self, schema: Any) -> dict[str, Any]:
        node = super().timedelta_schema(schema)
        return {**node, KIND: "duration"} if "format" in node else node


def _with_zone(node: dict[str, Any], schema: Any) -> dict[str, Any]:
    zone = {None: "optional", "naive": "absent"}.get(schema.get("tz_constraint"))
    return {**node, KIND: f"{node['format']}:{zone}"} if zone else node
