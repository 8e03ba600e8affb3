import json
import random

import pytest

from structgen_grammars import GrammarCompiler, GrammarError, UnsupportedSchemaError
from structgen_grammars.backends.llguidance.recursive_lexemes import cut_into_lexemes
from structgen_grammars.syntax.ebnf import parse_ebnf
from tests.grammars.driving import admits, after, allowed, random_text

JSON = r"""
// As in Lark's tutorial
?start: value
?value: object
      | array
      | string
      | SIGNED_NUMBER  -> number
      | "true"         -> true

      # A comment between alternatives
      | "null"         -> null
array  : "[" [value ("," value)*] "]"
object : "{" [pair ("," pair)*] "}"
pair   : string ":" value
string : ESCAPED_STRING

%import common (ESCAPED_STRING, SIGNED_NUMBER)
%import common.WS -> SPACE
%ignore SPACE
"""


STATEMENTS = """
start: statement+
statement: NAME "=" value | "if"i value "do" statement | "(" start ")"
value: NAME | INT ["px"] | value "+" value
%import common.CNAME -> NAME
%import common (INT, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""


@pytest.fixture(scope="module")
def by_bytes(byte_vocabulary):
    return GrammarCompiler(byte_vocabulary)


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        ('start: colour " " size\ncolour: "red" | "blue"\nsize: "S" | "L"', ["red S"], ["red", "redS"]),
        (JSON, [' {"a\\"" : [1 ,-2.5e3, true]}\n', "[]"], ["[1 2]", "tr ue", '"a"b"', "[1,]"]),
        (STATEMENTS, ["IF a do(b=10px c=1+d)", "if 1do a=b#c", "#\na=1b=2"], ["if ado b=1", "ifa do b=1", "a=bc=d"]),
        (STATEMENTS, ["a= # one\n1"], ["a= # one", "# a=1", "a=1 2"]),
        ('start: (/[a-z]+/ "\\n")+\n%ignore /#.*/', ["a#b\nc\n", "a\n#"], ["#a\n", "a#"]),
        ("pair: 'a' rest\nrest: '::=' |", ["a::=", "a"], ["::="]),
        ('first: "x"\nstart: "a".."c"~2 "d"~1..2 "e"{,1} "f"{2,}', ["acdff", "bbddefff"], ["x", "adff", "acdf"]),
        ('start: "on"i /o.f/is [/\\//]', ["oNO\nF", "onoff/"], ["onof"]),
        (r'start: "\u00e9\ud83e\udd8a\x41\n\"\d"', ['é🦊A\n"\\d'], ["é"]),
        ('!start.2: my-word+ A\nmy-word[capture="w"]: "w"\nA.-1: "a" \\\n "b"', ["wwab"], ["ab"]),
        ('start: A A\nA: "a" "b"\n%ignore " "\n%ignore /#.*\\n/', [" ab #c\n ab ", "abab"], ["a bab"]),
        ('start: a\na: "x"\n%extend a: "y"\nB: "b"\n%override start: a B', ["xb", "yb"], ["x"]),
        ('start: /".*?"/ C\nC: "/*" ANY "*/"\nANY: /(.|\\n)*?/', ['"a"/*\n*/'], ['"a"b"/**/', '""/**/*/']),
        ('start: head "=" tail\nhead[lazy]: /.*/ "<f"\ntail[suffix="]"]: /.*/', ["a<b<f=c]"], ["<f<f=]", "<f=]]"]),
        ('start: NAME\nNAME: /[a-z]+/ & ~("if" | /.*xx.*/) | "0"', ["i", "ifx", "0"], ["if", "axxb", ""]),
        ('%llguidance {}\nstart: "f(" %json {"enum": [1, "a"]} ")"', ["f(1)", 'f("a")'], ["f(2)"]),
        ('start: "(" start ")" | %json {"type": "integer"}', ["((12))"], ["(1.5)", "(1"]),
        (
            "start: FLOAT C_COMMENT CNAME\n%import common (FLOAT, C_COMMENT, CNAME)",
            [".5/***/_a1"],
            ["5/**/a", "1./*/a"],
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_notation(by_bytes, rules, good, bad):
    grammar = by_bytes.ebnf(rules)
    assert [text for text in good + bad if grammar.check(text)] == good


def test_what_is_written_under_a_json_grammar_is_json(by_bytes):
    grammar = by_bytes.ebnf(JSON.replace("ESCAPED_STRING\n", '/"[a-c]?"/\n').replace("| SIGNED_NUMBER", '| "1"'))
    rng = random.Random(0)
    texts = list(filter(None, (random_text(grammar, rng, 80) for _ in range(30))))
    assert len({json.dumps(json.loads(text.replace("\f", " "))) for text in texts}) > 5


@pytest.mark.parametrize("rules", ['start: "x=" list', 'start: "x=" inner\ninner: "(" inner ")" | list'])
def test_every_keyword_of_an_inline_schema_is_enforced(by_bytes, rules):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    grammar = by_bytes.ebnf(f"{rules}\nlist: %json {json.dumps(schema)}")
    assert admits(grammar, "x=[1, 2]") and not admits(grammar, "x=[1, 1]")
    matcher = grammar.budget_matcher(12)
    assert all(map(matcher.accept, b"x=[1")) and ord("]") in allowed(matcher)


def test_an_inline_schema_under_a_named_back_end(byte_vocabulary, backend):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).ebnf('start: "x=" flag\nflag: %json {"const": true}')
    assert grammar.check("x=true") and not grammar.check("x=")


def test_words_that_cannot_run_together_are_lexemes():
    assert cut_into_lexemes(parse_ebnf(STATEMENTS)) is not None


def test_a_budget_is_met_with_words_apart(by_bytes):
    matcher, text = by_bytes.ebnf(STATEMENTS).budget_matcher(14), bytearray(b"if")
    assert all(map(matcher.accept, text))
    while not matcher.is_finished() and len(text) < 14:
        text.append(
            next((byte for byte in b" (a" if matcher.accept(byte)), 0) or next(filter(matcher.accept, range(256)))
        )
    assert by_bytes.ebnf(STATEMENTS).check(text.decode())


def test_a_tag_takes_lark(by_bytes):
    content = {"type": "grammar", "grammar": 'start: "(" start* ")"'}
    tag = {"type": "structural_tag", "format": {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}}
    assert by_bytes.structural_tag(tag).check("<a>(()())</a>") and not by_bytes.structural_tag(tag).check("<a>(</a>")


@pytest.mark.parametrize(
    "rules",
    [
        'root ::= <think> !<[{end}]>* </think> list\nlist ::= "[" list? "]"',
        'root ::= <[{begin}]> !</think>* <[{end}]> "[]"',
        'start: <think> <[^{end},0-1]>* <[{end}]> "[]"',
    ],
)
def test_token_references(compiler, rules):
    begin, end = (compiler.vocabulary.markers[name] for name in ("<think>", "</think>"))
    grammar = compiler.ebnf(rules.format(begin=begin, end=end))
    assert allowed(grammar.matcher()) == {begin}
    assert admits(grammar, "<think>", "Hm.", "[TOOL_CALLS]", "</think>", "[]")
    assert end not in allowed(after(grammar, "<think>", "</think>"))
    assert not admits(grammar, "<think>", "</thi", "nk>", "[]")


@pytest.mark.parametrize(
    ("rules", "kind", "cause"),
    [
        ('start: "a"\n  | b', GrammarError, "line 2, column 5: the rule 'b' is used but not defined"),
        ('start: "a"\nstart: "b"', GrammarError, "line 2, column 1: the rule 'start' is defined twice"),
        ('start: ("a"', GrammarError, r"line 1, column 12: expected '\)'"),
        ('start: "a"]', GrammarError, "line 1, column 11: expected a rule"),
        ("start: /[a/", GrammarError, "line 1, column 8: the regex is not valid"),
        ('start: "b".."a"', GrammarError, "line 1, column 8: .* is not a range"),
        ("start: <[3-1]>", GrammarError, "line 1, column 8: '3-1' is not a token's id"),
        ("start: <[0-999999999]>", GrammarError, "line 1, column 8: .* more tokens than the limit"),
        ("start: %json {nope}", GrammarError, "line 1, column 15: this is not JSON"),
        ("%import common.WSS", GrammarError, "line 1, column 9: `common` has no terminal 'WSS'"),
        ('A: "a"', GrammarError, "line 1, column 7: the grammar has no rule named 'start'"),
        ('start: "a" start', GrammarError, "rule 'start' can never end"),
        (r"start: /(a)\1/", UnsupportedSchemaError, "line 1, column 8: the regex has a backreference"),
        ("%import .secrets.KEY", UnsupportedSchemaError, "line 1, column 9: importing .secrets.KEY is not"),
        ('start: "a"\n%declare INDENT', UnsupportedSchemaError, "line 2, column 1: %declare is not"),
        ("start: list{a}", UnsupportedSchemaError, "line 1, column 8: a template is not"),
        ("start[max_tokens=3]: /.*/", UnsupportedSchemaError, "line 1, column 7: the option max_tokens is not"),
        ('start: %regex {"substring_chars": "a"}', UnsupportedSchemaError, "line 1, column 8: %regex is not"),
        ('%llguidance {"no_forcing": true}', UnsupportedSchemaError, "line 1, column 13: %llguidance .* is not"),
        ('start: A\nA: ~("a" A?)', UnsupportedSchemaError, "line 2, column .* holds recursion"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_lark_and_the_place(by_bytes, rules, kind, cause):
    with pytest.raises(kind, match=f"Lark {cause}"):
        by_bytes.ebnf(rules)
