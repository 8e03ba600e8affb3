"""A tool round trip through the `openai` package. The arguments always fit the tool's schema.

structgen serve
python examples/openai_tools.py [BASE_URL]
"""

import json
import sys
from typing import Literal

import openai
from pydantic import BaseModel

CELSIUS = {"Lima": 22, "Oslo": 17, "Rome": 28}


class GetWeather(BaseModel):
    """Look up the current weather in a city."""

    city: Literal["Lima", "Oslo", "Rome"]


def main(base_url: str = "http://127.0.0.1:30000/v1") -> None:
    client = openai.OpenAI(base_url=base_url, api_key="unused")
    request = {
        "model": client.models.list().data[0].id,
        "tools": [openai.pydantic_function_tool(GetWeather, name="get_weather")],
        "temperature": 0,
        "max_tokens": 200,
    }
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    # The default model is too small to decide on a call by itself.
    message = client.chat.completions.parse(messages=messages, tool_choice="required", **request).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        print(call.function.name, call.function.arguments)
        result = {"celsius": CELSIUS[call.function.parsed_arguments.city]}
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    print(client.chat.completions.create(messages=messages, **request).choices[0].message.content)


if __name__ == "__main__":
    main(*sys.argv[1:])
