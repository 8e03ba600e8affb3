"""What is ignored, what is refused, and that each refusal names the caller's own field."""

import pytest

from tests.server.openai.puppet import ADD, CITY, CITY_FORMAT, QUESTION, function

HARMLESS = {
    **dict.fromkeys(["user", "safety_identifier", "service_tier", "prompt_cache_key", "session_id"], "x"),
    **dict.fromkeys(["conversation_id", "routing_key", "guided_decoding_backend", "never_heard_of"], "x"),
    "metadata": {"a": "b"},
    "store": True,
    "priority": 3,
    "length_penalty": 2.0,
    "prediction": {"type": "content", "content": "x"},
    "reasoning_effort": "low",
    "verbosity": "low",
    "stream_options": {"include_obfuscation": True},
}
NEUTRAL = {
    **dict.fromkeys(["audio", "temperature", "stop", "tools", "tool_choice", "seed", "response_format"]),
    **dict.fromkeys(["echo", "use_beam_search", "return_hidden_states", "add_special_tokens", "logprobs"], False),
    "modalities": ["text"],
    "functions": [],
    "function_call": "none",
    "bad_words": [],
    "best_of": 1,
    "suffix": "",
    "top_logprobs": 0,
    "separate_reasoning": True,
    "structured_outputs": {"json": None, "json_object": False},
}
UNSUPPORTED = {
    "audio": {"voice": "x"},
    "modalities": ["text", "audio"],
    "web_search_options": {"search_context_size": "low"},
    "moderation": {"model": "x"},
    "functions": [ADD["function"]],
    "function_call": {"name": "add"},
    "best_of": 2,
    "suffix": "x",
    "echo": True,
    "use_beam_search": True,
    "bad_words": ["x"],
    "allowed_token_ids": [1],
    "truncate_prompt_tokens": 5,
    "prompt_logprobs": 0,
    "logits_processors": ["x"],
    "chat_template": "{{ 1 }}",
    "documents": [{"text": "x"}],
    "guided_whitespace_pattern": " ",
    "return_hidden_states": True,
    "return_fields": True,
    "bootstrap_room": 1,
    "max_thinking_tokens": 5,
    "beam_width": 2,
    "choice": ["a"],
    "image_data": "AAAA",
    "sampling_params": {"regex": "a"},
    "separate_reasoning": False,
    "add_special_tokens": True,
    "response_fromat": CITY_FORMAT,
}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("fields", [HARMLESS, NEUTRAL])
def test_harmless_fields_and_neutral_values_pass(smol, fields):
    assert smol.chat("Fine", **fields).message.content == "Fine"


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_field_that_would_change_the_answer_is_refused(smol, name):
    assert smol.refusal(**{name: UNSUPPORTED[name]})["param"] == name


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "robot"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "content"),
        ({"messages": [*QUESTION, {"role": "tool", "content": "x"}]}, "messages[1]", "tool_call_id"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0]", "function_call"),
        ({"messages": user({"type": "input_audio"})}, "messages[0].content[0]", "input_audio"),
        ({"messages": user({"type": "file"})}, "messages[0].content[0]", "file"),
        (
            {"messages": user({"type": "image_url", "image_url": {"url": "AAAA"}}), "tools": [ADD]},
            "messages[0].content[0]",
            "does not take images",
        ),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "messages", "context length"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens", "context length"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most"),
        ({"top_p": 1.5}, "top_p", "1.5"),
        ({"n": 129}, "n", "128"),
        ({"seed": "1"}, "seed", "integer"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "vocabulary"),
        ({"stop_regex": "("}, "stop_regex", ""),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template", "variable"),
        ({"model": "acme/tiny:absent"}, "model", "absent"),
        ({"response_format": {"type": "yaml"}}, "response_format", "yaml"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
            "response_format.json_schema.schema",
            "required",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "strng"}}}},
            "response_format.json_schema.schema",
            "strng",
        ),
        ({"response_format": CITY_FORMAT, "regex": "a"}, "regex", "only one constraint"),
        ({"structured_outputs": {"json": CITY, "choice": ["a"]}}, "structured_outputs.choice", "only one constraint"),
        (
            {"structured_outputs": {"json": CITY, "whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
            "",
        ),
        ({"guided_regex": "([a-z"}, "guided_regex", ""),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_json": False}, "guided_json", ""),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type", "custom"),
        ({"tools": [ADD, ADD]}, "tools[1].function.name", "earlier tool"),
        ({"tools": [function('a"b')]}, "tools[0].function.name", "pattern"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]},
            "tools[0].function.parameters",
            "object",
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [ADD], "tool_choice": "always"}, "tool_choice", "always"),
        ({"tools": [ADD], "tool_choice": named("sub")}, "tool_choice.function.name", "sub"),
        ({"tools": [ADD], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "allowed_tools"),
        (
            {"tools": [ADD], "tool_choice": named("add"), "response_format": CITY_FORMAT},
            "tool_choice",
            "response_format",
        ),
        ({"tools": [ADD], "regex": ".*"}, "regex", "tool_choice"),
    ],
)
def test_a_fault_in_a_chat_request_is_a_400_even_for_a_stream(smol, fields, param, cause):
    error = smol.refusal(**fields, stream=True)
    assert error["param"] == param and error["message"].startswith(f"{param}: ") and cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
        ({"prompt": [[1], [10**9]], "echo": True}, "prompt[1]"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [ADD]}, "tools"),
    ],
)
def test_a_fault_in_a_completion_request(smol, fields, param):
    assert smol.refusal("completions", **fields)["param"] == param
