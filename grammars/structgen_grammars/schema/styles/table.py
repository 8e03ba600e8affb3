"""The styles, by their names in a `json_schema` format. All but those with Python's literals are xgrammar's too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from structgen_grammars.errors import UnsupportedSchemaError

BLANKS = " \t\r\n"
KEY, TYPE, GAP = "{key}", "{type}", "{gap}"
_PARENTHESES = "()"
_SLOT = re.compile(r"(\{(?:key|type|gap)\})")


@dataclass(frozen=True, slots=True)
class Style:
    """An object is a run of elements: `opening`, a member's value, `closing`. Strings stand there unquoted.

    Without an `opening`, the style is JSON with bare keys, and with `closing` on both sides of a raw string. If
    `closing` is a pair of parentheses, they enclose the keyword arguments of a Python call.
    """

    opening: str
    closing: str
    types: Mapping[str, str] = field(default_factory=dict)  # What stands for {type}, by the kind of value
    item: str = ""  # Opens an array's item. If there is none, the arrays and objects inside an element are JSON.
    item_key: str = ""  # What stands for {key} where an item closes
    not_in_keys: str = '<>"'
    escapes: Mapping[str, str] = field(default_factory=dict)  # In keys
    newlines: bool = False  # A newline on either side of a string is no part of it.
    is_tight: bool = False  # No whitespace stands around a number, a boolean or null.
    python: bool = False  # Where JSON may stand, so may Python's literals.

    @property
    def is_markup(self) -> bool:
        return bool(self.opening)

    @property
    def is_call(self) -> bool:
        return self.closing == _PARENTHESES

    @property
    def needs_object(self) -> bool:
        """Whether it spells only the members of an object."""
        return self.is_markup or self.is_call

    @property
    def lead(self) -> str:
        """The fixed text that an element begins with."""
        return pieces(self.opening)[0]

    @property
    def terminator(self) -> str:
        """What ends a string, which therefore cannot hold it. A call's strings have escapes instead."""
        return "" if self.is_call else self.closing.partition("</" + KEY)[0]

    @property
    def closes_by_name(self) -> bool:
        return KEY in self.closing

    def spell_key(self, key: str) -> str:
        return key.translate(str.maketrans(dict(self.escapes)))

    def element(self, key: str | None, kind: str) -> tuple[str, str]:
        """The opening and closing of a member or, with no key, of an item."""
        slots = {"key": self.item_key if key is None else self.spell_key(key), "type": self.types.get(kind), "gap": ""}
        return (self.item if key is None else self.opening).format(**slots), self.closing.format(**slots)

    def tokens(self, markers: Mapping[str, int]) -> dict[str, int]:
        """Those of a vocabulary's markers that the style's fixed text holds."""
        fixed = [text for template in (self.opening, self.closing, self.item) for text in pieces(template)[::2]]
        return {name: token for name, token in markers.items() if any(name in text for text in fixed)}


def pieces(template: str) -> list[str]:
    """Fixed texts, with a slot between each two."""
    return _SLOT.split(template)


def _types(string: str, scalar: str, array: str, mapping: str) -> dict[str, str]:
    return {"string": string, "number": scalar, "boolean": scalar, "null": scalar, "array": array, "object": mapping}


def _deepseek(name: str) -> Style:
    tag = f"\uff5cDSML\uff5c{name}"
    return Style(f'<{tag} name="{KEY}" string="{TYPE}">', f"</{tag}>", _types("true", "false", "false", "false"))


_MINIMAX = "]<]minimax[>["

STYLES = {
    "qwen_xml": Style("<parameter={key}>", "</parameter>", not_in_keys="<>", newlines=True),
    "minimax_xml": Style('<parameter name="{key}">', "</parameter>"),
    "minimax_m3_xml": Style(
        _MINIMAX + "<{key}>", _MINIMAX + "</{key}>", item=_MINIMAX + "<item>", item_key="item", is_tight=True
    ),
    "deepseek_xml": _deepseek("parameter"),
    "deepseek_v4_1_xml": _deepseek(" parameter"),
    "glm_xml": Style("<arg_key>{key}</arg_key>{gap}<arg_value>", "</arg_value>", not_in_keys="<"),
    "cohere_xml": Style(
        '<cofl:value name="{key}" type="{type}">',
        "</cofl:value>",
        _types("raw", "json", "list", "dict"),
        item='<cofl:value type="{type}">',
        not_in_keys="",
        escapes={"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"},
    ),
    "kimi_k3_xml": Style(
        '<|open|>argument key="{key}" type="{type}"<|sep|>',
        "<|close|>argument<|sep|>",
        {kind: kind for kind in ("string", "number", "boolean", "null", "array", "object")},
        not_in_keys="",
        escapes={"&": "&amp;", '"': "&quot;"},
    ),
    "gemma": Style("", '<|"|>', not_in_keys="<:,{}[]"),
    "python": Style("", _PARENTHESES, not_in_keys="=,()'\"\\", python=True),
}
STYLES |= {f"{name}_python": replace(STYLES[name], python=True) for name in ("qwen_xml", "gemma")}


def style_named(name: str, pointer: str | None = None) -> Style:
    """`pointer` is where the name stands, for the refusal of one that is unknown."""
    if name not in STYLES:
        hint = f"Use one of json, {', '.join(STYLES)}."
        raise UnsupportedSchemaError(f"the style {name!r} is not supported", pointer, "style", hint)
    return STYLES[name]
