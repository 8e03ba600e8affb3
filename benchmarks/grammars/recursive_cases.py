"""Recursive grammars as people write them, each with a text to mask."""

import json
import random
from typing import NamedTuple

_NEWS = (
    "the river rose after three days of rain, and by morning the lower road was closed. Farmers moved their cattle "
    "uphill while the council opened the school as a shelter; nobody could remember a wetter spring. Engineers say "
    "that the old bridge is sound, though a café on the quay lost its cellar and 40 crates of apples."
)


class Case(NamedTuple):
    grammar: str
    text: str


def _prose(num_words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_NEWS.split(), k=num_words))


_REPORT = {
    "title": _prose(8, 0),
    "sections": [
        {"id": n, "done": n % 2 == 0, "body": _prose(150, n), "notes": [_prose(40, -n), {"score": n / 4}]}
        for n in range(6)
    ],
}

_JSON = r"""
root    ::= object
value   ::= object | array | string | number | ("true" | "false" | "null") space
object  ::= "{" space (member ("," space member)*)? "}" space
member  ::= string ":" space value
array   ::= "[" space (value ("," space value)*)? "]" space
string  ::= "\"" ([^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" space
number  ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9]{1,3})? space
space   ::= "" | " " | "\n" [ \t]{0,20}
"""

_JSON_RIGHT_RECURSIVE = r"""
root     ::= object
value    ::= object | array | string | number | "true" | "false" | "null"
object   ::= "{" space members? space "}"
members  ::= string space ":" space value | string space ":" space value space "," space members
array    ::= "[" space elements? space "]"
elements ::= value (space "," space elements)?
string   ::= "\"" chars "\""
chars    ::= "" | [^"\\] chars | "\\" ["\\/bfnrt] chars
number   ::= "-"? [0-9]+ ("." [0-9]+)?
space    ::= ([ \t\n] space)?
"""

_MARKUP = """
root ::= "<p>" (text | root)* "</p>"
text ::= [^<]+
"""

_XML = r"""
root      ::= element
element   ::= "<" name attribute* space? ("/>" | ">" space? content space? "</" name ">")
attribute ::= space name "=\"" [^"<]* "\""
content   ::= (text | entity | element)*
text      ::= [^<&]+
entity    ::= "&" [a-z]+ ";"
name      ::= [a-z] [a-z0-9]*
space     ::= [ \n]+
"""

_BOUNDED = r"""
root ::= "[" item ("," item)* "]"
item ::= "\"" char{0,200} "\"" | root
char ::= [^"\\] | "\\" ["n]
"""

_SQL = r"""
root      ::= select ";"
select    ::= "SELECT" sp columns sp "FROM" sp source (sp "WHERE" sp condition)? (sp "ORDER BY" sp name)?
columns   ::= "*" | value (opt "," opt value)*
source    ::= name | "(" opt select opt ")" sp "AS" sp name
condition ::= test (sp ("AND" | "OR") sp test)*
test      ::= "NOT" sp test | "(" condition ")" | value opt compare opt value | value sp "IN" sp "(" select ")"
compare   ::= "=" | "<" | "<=" | ">" | "<>"
value     ::= name ("." name)? | name "(" columns ")" | [0-9]+ | "'" [^']* "'"
name      ::= [a-zA-Z_] [a-zA-Z0-9_]*
sp        ::= [ \n]+
opt       ::= [ \n]*
"""
_QUERY = (
    "SELECT customer.name, count(*), max(total) FROM (SELECT * FROM orders WHERE total > 100) AS recent\n"
    "WHERE NOT (region = 'north of the river' OR age <= 30) AND id IN (SELECT buyer FROM returns) ORDER BY surname"
)

_LARK_SQL = """
start: select ";"
select: "SELECT" columns "FROM" source ["WHERE" test] ["ORDER" "BY" CNAME]
columns: "*" | value ("," value)*
source: CNAME | "(" select ")" "AS" CNAME
test: test ("AND" | "OR") test | "NOT" test | "(" test ")" | value COMPARE value | value "IN" "(" select ")"
value: CNAME ["." CNAME] | CNAME "(" columns ")" | INT | /'[^']*'/
COMPARE: "=" | "<" | "<=" | ">" | "<>"
%import common (CNAME, INT, WS)
%ignore WS
"""

_ARITHMETIC = """
root ::= expr
expr ::= expr " "? [-+*/] " "? expr | "(" expr ")" | "-" expr | [0-9]+ | [a-z]+
"""

_C = r"""
root       ::= (ws function)+ ws
function   ::= type " " name "(" (type " " name ("," ws type " " name)*)? ")" ws block
type       ::= "int" | "float" | "char"
block      ::= "{" ws (statement ws)* "}"
statement  ::= block | (type " ")? name ws "=" ws expression ";" | call ";" | return | flow | note
return     ::= "return " ws expression ";"
flow       ::= ("while" | "if") ws "(" expression ")" ws statement (ws "else" ws block)?
note       ::= "//" [^\n]* "\n" | "/*" ([^*] | "*" [^/])* "*/"
expression ::= term (ws ("+" | "-" | "*" | "<" | "<=" | "==") ws term)*
term       ::= name | [0-9]+ | call | "\"" [^"]* "\"" | "(" expression ")"
call       ::= name "(" (expression ("," ws expression)*)? ")"
name       ::= [a-zA-Z_] [a-zA-Z_0-9]*
ws         ::= [ \t\n]*
"""
_FUNCTION = """
int count_steps(int start, int limit) {
  // Walk towards the limit and report each step
  int steps = 0;
  while (start < limit) {
    if (steps == 10) { print("still walking", steps); } else { start = next(start) + 1; }
    steps = steps + 1; /* one more step */
  }
  return steps * (limit - start);
}
"""

_LISP = r"""
root ::= "(" (ws item)* ws ")"
item ::= [a-z0-9+*<=?-]+ | "\"" [^"]* "\"" | root
ws   ::= [ \n]*
"""
_DEFINITION = '(define (factorial n) "The product of the numbers up to n"\n (if (<= n 1) 1 (* n (factorial (- n 1)))))'

_MARKDOWN = r"""
root   ::= item+
item   ::= " "{0,8} ("- " | [0-9]+ ". ") inline "\n"
inline ::= ([^\n*\[\]] | "**" inline "**" | "[" inline "](" [^)]* ")")+
"""

CASES = {
    "json": Case(_JSON, json.dumps(_REPORT, indent=2, ensure_ascii=False)),
    "markup": Case(_MARKUP, "<p>" + "".join(f"{_prose(220, n)}<p>{_prose(220, -n)}</p>" for n in range(4)) + "</p>"),
    "json-right": Case(_JSON_RIGHT_RECURSIVE, json.dumps(_REPORT, ensure_ascii=False)),
    "xml": Case(_XML, "<doc>" + "".join(f'\n<p id="{n}">{_prose(60, n)} &amp; <br/></p>' for n in range(5)) + "</doc>"),
    "bounded": Case(_BOUNDED, json.dumps([[_prose(22, n)] for n in range(8)], separators=",:", ensure_ascii=False)),
    "sql": Case(_SQL, _QUERY + ";"),
    "arithmetic": Case(_ARITHMETIC, " + ".join(["(price - 12) * -rate / (3 + total)"] * 12)),
    "c": Case(_C, _FUNCTION * 3),
    "c-glued": Case(_C.replace('"return "', '"return"'), _FUNCTION * 3),  # A keyword can run into a name.
    "lark-sql": Case(_LARK_SQL, _QUERY + ";"),
    "lisp": Case(_LISP, f"({_DEFINITION * 6})"),
    "markdown": Case(
        _MARKDOWN, "".join(f"- {_prose(25, n)} **see [this](a.md)**\n  1. {_prose(9, n)}\n" for n in range(6))
    ),
}
