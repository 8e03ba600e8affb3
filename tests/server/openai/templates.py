"""Small chat templates with the habits, and the refusals, of each family's real ones."""

QWEN = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif open_thinking %}<think>
{% endif %}{% endif %}"""

LLAMA3 = """\
{%- if tools is not none %}Functions: {{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if "tool_calls" in message %}
{%- if message.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{%- set function = message.tool_calls[0].function -%}
{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
{%- else %}{{ message.content }}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant
"""

MISTRAL_LIST = """\
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for message in messages %}
{%- if message.tool_calls is defined %}[TOOL_CALLS][
{%- for call in message.tool_calls %}
{%- if call.id | length != 9 %}{{ raise_exception("ids have nine characters") }}{% endif %}
{{- (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ "]" if loop.last else ", " }}{% endfor %}
{%- elif message.role == "tool" %}[TOOL_RESULTS]{{ message.tool_call_id }} {{ message.content }}
{%- else %}[INST]{{ message.content }}[/INST]{% endif %}{% endfor %}"""

MISTRAL = """\
Think between [THINK] and [/THINK].
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for message in messages %}[INST]{{ message.content }}[/INST]
{%- for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}{% endfor %}"""

# No system turn, no tools, and speakers that must alternate.
GEMMA = """\
{%- for message in messages %}
{%- if message.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("must alternate") }}{% endif -%}
<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"""

# It has tools, in a syntax that is none of ours.
XML_CALLS = """\
{%- if tools %}Write <function=NAME> for {{ tools | tojson }}{% endif %}
{%- for message in messages %}<{{ message.role }}>{{ message.content }}
{%- for call in message.tool_calls %}<tool_call><function={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}
{%- endfor %}{% endfor %}"""
