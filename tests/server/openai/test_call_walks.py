"""Whatever the mask of a syntax lets through is read as calls whose arguments fit their tools."""

import asyncio
import json
import random
from types import SimpleNamespace

import jsonschema
import pytest

from structgen.engine.thinking.markers import ANALYSIS_CHANNEL, THINK_TAGS
from structgen.engine.verdict.finding import Finding, examine
from structgen.server.openai.call_families import BY_FLAG, QWEN_XML
from structgen.server.openai.markup import usual_text
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.output_reader import OutputReader
from structgen.server.openai.requests import ChatRequest
from structgen.server.openai.stated_constraint import StatedConstraint
from structgen.server.openai.tools import tool_use
from structgen_grammars import GrammarCompiler, Vocabulary
from tests.grammars import driving
from tests.server.openai.puppet import CITY, QUESTION, function

TOOLS = [
    function("get"),
    function("get_all", a={"type": "string", "maxLength": 40}, b={"type": ["boolean", "null"]}),
    function("get.it", c={"anyOf": [{"enum": ["1", "None"]}, {"type": "array", "items": {"type": "string"}}]}),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
END, WALKS = 256, 2


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(Vocabulary.of_bytes())


def grammar_of(syntax, choice):
    request = ChatRequest(messages=QUESTION, tools=TOOLS, tool_choice="required" if choice == "required" else "auto")
    answer = StatedConstraint("json_schema", CITY, "response_format") if choice == "format" else None
    return OutputGrammar(answer, {}, tool_use(request, syntax), ANALYSIS_CHANNEL if syntax.channels else THINK_TAGS)


def walk(grammar, syntax, rng):
    """Random bytes, and the syntax's own markup wherever it may stand, inside a string too. A budget ends it."""
    parts = (syntax.opening, syntax.before_name, syntax.after_arguments, syntax.closing, syntax.separator or "")
    marks = [usual_text(part).encode() for part in parts if part] + [b'"', b"'", b"]", b")", b"\\\\"]
    matcher, text = grammar.budget_matcher(2000), b""
    for _ in range(rng.randrange(20, 200)):
        options = sorted(driving.allowed(matcher) - {END})
        if not options:
            break
        printed = [byte for byte in options if 32 < byte < 127] or options
        for byte in rng.choice(marks) if rng.random() < 0.2 else [rng.choice(printed)]:
            if not matcher.accept(byte):
                break
            text += bytes([byte])
    return (text + bytes(matcher.ending())).decode()


def read(grammar, parts, judge=examine):
    """The content, the calls, and whether the reply stays valid."""

    async def ask(question):
        return judge(question)

    async def follow():
        reader, events = OutputReader(grammar, SimpleNamespace(examine=ask), None), []
        for index, part in enumerate(parts, 1):
            meta = {"finish_reason": {}, "valid": True} if index == len(parts) else {"finish_reason": None}
            events.append(await reader.read({"text": part, "output_ids": [], "meta_info": meta}))
        return events

    events, content, calls = asyncio.run(follow()), "", []
    for kind, text, _ in (piece for event in events for piece in event["pieces"]):
        content += text * (kind == "content")
        calls += [[text, ""]] * (kind == "call")
        if kind == "arguments":
            calls[-1][1] += text
    return content, calls, events[-1]["meta_info"]["valid"]


@pytest.mark.parametrize("choice", ["auto", "required", "format"])
@pytest.mark.parametrize("syntax", BY_FLAG["auto"], ids=lambda syntax: syntax.name)
def test_every_output_reads_as_valid_calls_or_an_answer(compiler, syntax, choice):
    output, rng = grammar_of(syntax, choice), random.Random(syntax.name)
    lowered = compiler.lower(output.constraint)
    assert all("lark" in branch for branch in json.loads(lowered.program)), "it needs the slow matcher"
    for _ in range(WALKS):
        text = walk(compiler.bind(lowered), syntax, rng)
        content, calls, is_valid = read(output, [text])
        assert (content, calls, True) == read(output, list(text)) and is_valid, text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        if choice == "auto":
            assert syntax.channels or syntax.trigger not in content, text
        else:
            assert (content == "") if calls else (choice == "format" and json.loads(content)["city"]), text


def test_arguments_that_the_validator_cannot_decide_are_not_called_valid():
    text = QWEN_XML.spell([("get.it", {"c": "1"})])
    assert read(grammar_of(QWEN_XML, "auto"), [text]) == ("", [["get.it", '{"c": "1"}']], True)
    assert read(grammar_of(QWEN_XML, "auto"), [text], lambda _: Finding(None)) == ("", [["get.it", '{"c": 1}']], False)
