"""Spells any bytes as a regex, grammar, tag or schema, so that most of a fuzzer's inputs get past the first check."""

# ruff: noqa: SIM905 (long lists read better as words)

from structgen_grammars.schema.ir.formats import FORMATS
from structgen_grammars.schema.styles.table import STYLES

_ODD = [" ", "\n", "\x00", "é", "ß", "İ", "\U0001f600", "\U0010ffff", "\ud800", '"', "\\"]
REGEX = [
    *r"a b c A 0 9 a b . | | ( ) ( ) (?: (?= (?! (?<= (?<! (?<n> (?P<n> (?P=n) (?> (?# (?(1) [ ] [^ - [a-c]".split(),
    *r"[^a] ^ $ * + ? {2} {0} {1,3} {2,} {,2} { } , {99999} {4294967296} (?i) (?s) (?m) (?x) (?a) (?L) (?i:".split(),
    *r"(?-i: \d \D \w \W \s \S \b \B \A \Z \z \1 \0 \x41 \x \u00e9 \ud83d \ude00 \u{1F600} \U0010ffff \cA".split(),
    *r"\p{Lu} \P{Nd} \pN \p{ \p{^Lu} \N{DASH} \k [:alpha:] && -- ~~ #".split(),
    *_ODD,
]
EBNF = [
    *r'"a" "b" "ab" "" "\n" "\x41" "\ud800" "\U00110000" "\q" [a-c] [^a] [^] [] [c-a] [\ud800-\udfff] [ ] .'.split(),
    *"| | | ( ) ( ) * + ? {2} {0} {1,3} {2,} {3,1} {99999} {999999999999999999} { } # ::= <[7]> !<[7]>".split(),
    *[" root ", " x ", " y ", "\nx ::= ", "\ny ::= ", "\nroot ::= "],
    *_ODD,
]
LARK = [
    *r'"a" "b" "ab"i "" "\n" "a".."c" /a+/ /[^a]/s /(?=a)/ /\b/ /(/'.split(),
    *"| | ( ) ( ) [ ] * + ? ~2 ~1..3 ~99999 {2,} -> ! _".split(),
    *[" start ", " x ", " X ", " INT ", " WS ", "\nx: ", "\n?x.2: ", "\nX: ", " <[7]> ", " <[^7-9]> ", " %json {} "],
    *["\n%import common.INT\n", "\n%import common (WS, INT)\n", "\n%ignore ", "\n%declare X\n", "//", "\nx[lazy]: "],
    *_ODD,
]
JSON = [*r'{ } [ ] : , " " "a" 1 - . e true null \u d83d de00 00e9 \n \" \\'.split(), *_ODD]
_NAMES = ["a", "b", "c", "", "a/b", "~", "é", "\ud800", '"', "$ref", "<a>", "</a>", "<", "\n"]
_COUNTS = [0, 1, 2, 3, 1, 2, 7, 2.0, 100_000, 2**31, 2**64, -1]
_NUMBERS = [0, 1, -1, 2, 3, 10, 0.5, 0.1, -0.0, 1e-7, 1e21, 1e308, 5e-324, 2**53 + 1, -(2**64), 10**400]
_TIMES = [*[1] * 61, 2, 30, 1100]  # The last is past the recursion limit.
_TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
_REFERENCES = (
    "# #/$defs/a #/$defs/b #/properties/a #/items #/allOf/0 #/allOf/- #/enum/0 #a #/% #/~2 a a#a [ //[".split()
)
_DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (3, 4, 6, 7)]
_DRAFTS += [f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")]
_KEYWORDS = {
    "type": "type type type type",
    "value": "const default",
    "values": "enum",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "count": "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
    "regex": "pattern",
    "format": "format",
    "flag": "uniqueItems nullable x-verbatim $recursiveAnchor exclusiveMinimum",
    "names": "required required",
    "reference": "$ref $ref $dynamicRef $recursiveRef $id",
    "name": "$anchor $dynamicAnchor",
    "draft": "$schema",
    "schema": "items items additionalItems additionalProperties contains propertyNames not if then else "
    "unevaluatedItems unevaluatedProperties",
    "schemas": "allOf anyOf oneOf prefixItems items",
    "named_schemas": "properties properties properties patternProperties dependentSchemas dependencies $defs $defs",
    "named_names": "dependentRequired dependencies",
}
_KEYWORD_KINDS = [(keyword, kind) for kind, keywords in _KEYWORDS.items() for keyword in keywords.split()]
_FORMAT_FIELDS = {
    "const_string": {"value": "name"},
    "regex": {"pattern": "regex"},
    "grammar": {"grammar": "ebnf"},
    "json_schema": {"json_schema": "schema"},
    "token": {"token": "count"},
    "any_tokens": {"exclude_tokens": "counts"},
    "any_text": {"excludes": "names"},
    "sequence": {"elements": "parts"},
    "or": {"elements": "parts"},
    **{name: {"content": "part"} for name in ("optional", "star", "plus")},
    "repeat": {"min": "count", "max": "count", "content": "part"},
    "tag": {"begin": "name", "content": "part", "end": "name"},
    "triggered_tags": {"triggers": "names", "tags": "tags", "at_least_one": "flag", "stop_after_first": "flag"},
    "tags_with_separator": {"tags": "tags", "separator": "name", "at_least_one": "flag"},
}


class Speller:
    """Each choice takes a byte. Once they run out, every choice is the first, which ends the value."""

    def __init__(self, data):
        self._bytes = iter(data)

    def pick(self, options):
        return options[next(self._bytes, 0) % len(options)]

    def text(self, pieces, most=12):
        return "".join(self.pick(pieces) * self.pick(_TIMES) for _ in range(self.pick(range(most))))

    def several(self, make):
        return [make() for _ in range(self.pick([0, 1, 1, 2, 2, 3]))]

    def of_kind(self, kind):
        """Now and then a value of any other kind."""
        return self.value() if self.pick(range(32)) == 31 else getattr(self, kind)()

    def value(self):
        def members():
            return {self.name(): value for value in self.values()}

        return self.pick([self.flag, self.name, self.number, lambda: None, self.values, members])()

    def schema(self):
        if self.pick(range(12)) == 11:
            return self.flag()
        pairs = [self.pick(_KEYWORD_KINDS) for _ in range(self.pick(range(5)))]
        return {keyword: self.of_kind(kind) for keyword, kind in pairs}

    def structural_tag(self):
        if self.pick(range(4)):
            return {"type": "structural_tag", "format": self.part()}
        structures = self.several(lambda: self._fields({"begin": "name", "schema": "schema", "end": "name"}))
        return {"structures": structures, "triggers": self.of_kind("names")}

    def part(self):
        name = self.pick(list(_FORMAT_FIELDS))
        style = {"style": self.pick(list(STYLES))} if name == "json_schema" and self.flag() else {}
        return {"type": name, **self._fields(_FORMAT_FIELDS[name]), **style}

    def _fields(self, kinds):
        return {key: self.of_kind(kind) for key, kind in kinds.items()}

    def regex(self):
        return self.text(REGEX)

    def ebnf(self):
        return "root ::= " + self.text(EBNF, 16)

    def lark(self):
        return "start: " + self.text(LARK, 16)

    def flag(self):
        return self.pick([True, False])

    def name(self):
        return self.pick(_NAMES)

    def number(self):
        return self.pick(_NUMBERS)

    def count(self):
        return self.pick(_COUNTS)

    def type(self):
        return self.pick(_TYPES) if self.pick(range(4)) < 3 else self.several(lambda: self.pick(_TYPES))

    def format(self):
        return self.pick(sorted(FORMATS))

    def reference(self):
        return self.pick(_REFERENCES)

    def draft(self):
        return self.pick(_DRAFTS)

    def values(self):
        return self.several(self.value)

    def names(self):
        return self.several(self.name)

    def counts(self):
        return self.several(self.count)

    def schemas(self):
        return self.several(self.schema)

    def parts(self):
        return self.several(self.part)

    def tags(self):
        return self.several(lambda: self._fields(_FORMAT_FIELDS["tag"]))

    def named_schemas(self):
        return {self.name(): schema for schema in self.schemas()}

    def named_names(self):
        return {name: self.names() for name in self.names()}
