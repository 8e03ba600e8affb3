"""A tool round trip through each real chat template, and the template's own call through the mask and the reader."""

import asyncio
import json
import re

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from structgen.engine.async_engine import ChatProfile
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.verdict.finding import examine
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.server.openai.conversation import fit_conversation, template_tools
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.output_reader import OutputReader
from structgen.server.openai.requests import ChatRequest
from structgen.server.openai.template_probe import probe_template
from structgen.server.openai.tools import tool_use
from structgen_grammars import GrammarCompiler, Vocabulary
from tests.grammars import driving
from tests.real_templates import ALL_NAMES, endings_of, tokenizer_for
from tests.server.openai.puppet import QUESTION, function

# By a template's name, the first that fits. Those that fit none know no calls.
SYNTAXES = {
    r"qwen3_5|qwen3_coder(_v2)?$": "Qwen XML (with Python's literals)",
    r"qwen3_[68]|qwen3_coder": "Qwen XML",
    r"qwen3|qwen2_5(?!_vl)": "Hermes",
    r"glm": "GLM",
    r"gemma4": "Gemma 4",
    r"gptoss": "harmony",
    r"lfm2": "LFM2",
    r"llama3_[12](?!_v2)": "Llama 3",
    r"mistral_(7b_v0_3|nemo)": "Mistral list",
    r"mistral_(large|medium)": "Mistral",
    r"phi4_mini": "Phi-4-mini",
    r"deepseekv3_v[56]": "DeepSeek V3.1",
    r"deepseekv4": "DeepSeek V4.1",
    r"deepseek": "DeepSeek V3",
}
# Where the templates of a family may render no call, the model has these tokens all the same.
UNWRITTEN = {"lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"], "phi4_mini": ["<|tool_call|>", "<|/tool_call|>"]}
# These write a string between quotes as it is, so one with that quote or a backslash has no spelling of theirs.
UNESCAPED = re.compile(r"lfm2_2_5(_v2|_vl_v2)?$")

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
STOP = function("stop", city=TEXT, open={"type": "boolean"}, fee={"type": ["number", "null"]})["function"]["parameters"]
PLAN = function(
    "plan_trip",
    title=TEXT,
    notes=TEXT,
    code=TEXT,
    days={"type": "integer", "enum": [1, 3], "default": 1},
    budget=NUMBER,
    urgent={"type": "boolean"},
    guide={"type": ["string", "null"]},
    stops={"type": "array", "items": STOP},
)
TOOLS = [PLAN, function("plan")]


def arguments_for(name):
    awkward = "<b>é & [x], {y}: (z) </function>" + ' it\'s "so" \\n\\' * (not UNESCAPED.match(name))
    stops = [{"city": "Tromsø", "open": True, "fee": None}, {"city": "St John's", "open": False, "fee": 1.5}]
    values = awkward, "  one\n\ntwo\n", "42", 3, -1250.75, False, None, stops
    return dict(zip(PLAN["function"]["parameters"]["properties"], values, strict=True))


def calling(said, **calls):
    spelt = [{"id": id_, "function": {"name": name, "arguments": json.dumps(v)}} for id_, (name, v) in calls.items()]
    return {"role": "assistant", "content": said, "tool_calls": spelt}


class Model:
    """As much of a backend as a template and its tokenizer make."""

    def __init__(self, name):
        self.tokenizer = tokenizer_for(name)
        self.tokenizer.add_tokens([t for key, own in UNWRITTEN.items() if name.startswith(key) for t in own], True)
        self.encoder = PromptEncoder(self.tokenizer)
        self.markers = (habits := self.encoder.template.habits) and habits.markers
        profile = ChatProfile(self.encoder.template_text, tuple(self.tokenizer.get_added_vocab()), {})
        self.skills = asyncio.run(probe_template(self, profile, "auto"))

    async def render_chat(self, messages, chat):
        return self.encoder.render([Message(**message) for message in messages], chat)

    async def examine(self, question):
        return examine(question)

    def tools(self, choice="auto"):
        return tool_use(ChatRequest(messages=QUESTION, tools=TOOLS, tool_choice=choice), self.skills.syntax)

    def prompt(self, messages):
        """The text and the ids of the prompt that the chat route makes."""
        request, tools = ChatRequest(messages=messages), self.tools()
        turns = [Message(**turn.message) for turn in fit_conversation(request.messages, tools, self.skills)]
        chat = ChatOptions(tools=template_tools(tools, self.skills))
        text = self.encoder.render(turns, chat)
        return text, self.encoder.encode_chat(turns, chat, text)


def own_spelling(model, name, calls):
    """How the template itself writes the calls, or None if it writes none."""
    template, listed = _compile_jinja_template(model.encoder.template_text), template_tools(model.tools(), model.skills)
    for form, content in ((dict, ""), (json.dumps, ""), (json.dumps, None)):
        given = [{"name": function, "arguments": form(value)} for function, value in calls]
        past = [{"id": f"abcdefgh{i}", "type": "function", "function": one} for i, one in enumerate(given)]
        turns = [*QUESTION, {"role": "assistant", "content": content, "tool_calls": past}]
        try:
            spelt = template.render(messages=turns, tools=listed, bos_token="", eos_token="").rpartition("Hello")[2]
        except (TypeError, TemplateError):  # It takes the calls in another form, or in none.
            continue
        if "Tromsø" in spelt or "Troms\\u00f8" in spelt:
            spelt = spelt[re.search(f" ?{re.escape(model.skills.syntax.trigger)}", spelt).start() :]
            return re.split("|".join(map(re.escape, endings_of(name))), spelt)[0].rstrip()
    return None


def check_round_trip(model, arguments):
    said = {key: f"{key}-text" for key in ("rules", "ask", "remark", "one", "two", "again", "three", "answer", "more")}
    messages = [
        {"role": "system", "content": said["rules"]},
        {"role": "user", "content": said["ask"]},
        calling(said["remark"], a=("plan_trip", arguments), b=("plan_trip", {"title": "second-call"})),
        {"role": "tool", "tool_call_id": "a", "content": said["one"]},
        {"role": "tool", "tool_call_id": "b", "content": said["two"]},
        calling(said["again"], c=("plan_trip", {"title": "third-call"})),
        {"role": "tool", "tool_call_id": "c", "content": said["three"]},
        {"role": "assistant", "content": said["answer"]},
        {"role": "user", "content": said["more"]},
    ]
    for length, calls in ((5, ["-1250.75", "second-call"]), (7, ["third-call"]), (9, ["-1250.75", "third-call"])):
        text, ids = model.prompt(messages[:length])
        assert "urgent" in text.replace(json.dumps(arguments, ensure_ascii=False), ""), "the tools are not listed"
        assert [text.count(part) for part in [*list(said.values())[:length], *calls]] == [1] * (length + len(calls))
        assert text.index("one-text") < text.index("two-text")
        if (bos := model.tokenizer.bos_token_id) is not None:
            assert (ids[0], ids.count(bos)) == (bos, 1)
        if markers := model.markers:  # Only the reply's own thought may be open.
            past = text.rstrip().removesuffix(markers.opener).partition("ask-text")[2]
            assert all(markers.closer in thought for thought in past.split(markers.opener)[1:])


def check_own_calls(model, name, arguments):
    syntax = model.skills.syntax
    calls = [("plan_trip", arguments), ("plan", {})][: 1 if model.skills.one_call_a_turn else 2]
    spelt = own_spelling(model, name, calls)
    assert (spelt is None) == (not model.skills.replays_calls and "DeepSeek" not in syntax.name)
    spelt = spelt or syntax.spell(calls)
    thinking = model.markers and model.markers.left_by(model.prompt(QUESTION)[0])
    if thinking:
        spelt = f"{'' if thinking.begun else thinking.opener}Hm.{thinking.closer}{thinking.gap}{spelt}"
    tokens = model.tokenizer.encode(spelt, add_special_tokens=False)
    ends = model.tokenizer.convert_tokens_to_ids(endings_of(name))
    compiler = GrammarCompiler(Vocabulary.from_tokenizer(model.tokenizer, eos_token_ids=ends))
    for choice in ("auto", "required"):
        grammar = OutputGrammar(None, {}, model.tools(choice), thinking)
        matcher = compiler.bind(compiler.lower(grammar.constraint)).matcher()
        for count, token in enumerate(tokens, 1):
            assert matcher.accept(token), (choice, model.tokenizer.decode(tokens[:count]))
        assert set(ends) <= driving.allowed(matcher)
        event = {"text": spelt, "output_ids": tokens, "meta_info": {"finish_reason": {}, "valid": True}}
        event = asyncio.run(OutputReader(grammar, model, None).read(event))
        read = [json.loads(text) if kind == "arguments" else text for kind, text, _ in event["pieces"]]
        assert read == ["Hm."] * bool(thinking) + [part for call in calls for part in call]
        assert event["meta_info"]["valid"]


@pytest.mark.parametrize("name", [name for name in ALL_NAMES if "training" not in name])
def test_a_tool_round_trip(name):
    model, arguments = Model(name), arguments_for(name)
    syntax = next((syntax for pattern, syntax in SYNTAXES.items() if re.match(pattern, name)), None)
    assert (model.skills.syntax.name, model.skills.trained_to_call) == (syntax or "Hermes", bool(syntax))
    check_round_trip(model, arguments)
    check_own_calls(model, name, arguments)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4_v10", "<|turn>model\nSo.<|channel>thought\nHm.\n<channel|><|tool_call>"),
        ("gemma4", "So.<turn|>\n<|turn>user\nGo on.<turn|>\n<|turn>model\n<|channel>thought\nHm."),
        ("gptoss", "So.<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to="),
        ("lfm2_2_5_v3", "<think>Hm.</think>So.<|tool_call_start|>[plan()]"),
        ("mistral_nemo", "[INST]Go on.[/INST][TOOL_CALLS]"),
    ],
)
def test_the_text_and_the_thought_beside_a_past_call_stand_in_whole_turns(name, expected):
    call = {**calling("So.", a=("plan", {})), "reasoning_content": "Hm."}
    assert expected in Model(name).prompt([*QUESTION, call, {"role": "tool", "tool_call_id": "a", "content": "1"}])[0]


def test_a_template_that_takes_one_call_a_turn_names_each_result_rightly():
    results = [{"role": "tool", "tool_call_id": id_, "content": f"of {id_}"} for id_ in "ba"]
    text, _ = Model("gptoss").prompt([*QUESTION, calling(None, a=("plan", {}), b=("plan_trip", {})), *results])
    found = re.findall(r'functions\.(\w+) to=assistant[^"]*"([^"]*)"', text)
    assert found == [("plan", "of a"), ("plan_trip", "of b")]


@pytest.mark.parametrize("name", ["qwen3_6", "lfm2"])
def test_past_arguments_that_were_cut_short_are_still_shown(name):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "plan", "arguments": '{"cut-short'}}]}
    assert "cut-short" in Model(name).prompt([*QUESTION, call, {"role": "tool", "tool_call_id": "a", "content": ""}])[0]
