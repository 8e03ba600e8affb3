"""Get a Pydantic object through the `openai` package, whole and as a stream.

structgen serve
python examples/openai_parse.py [BASE_URL]
"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Booking(BaseModel):
    guest: str
    people: int
    day: Literal["Friday", "Saturday", "Sunday"]


def main(base_url: str = "http://127.0.0.1:30000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key="unused")
    note = "Maria Lund called. She wants a table for 4 on Saturday."
    request = {
        "model": client.models.list().data[0].id,
        "messages": [{"role": "user", "content": f"Give the guest, people and day of this booking as JSON: {note}"}],
        "response_format": Booking,
        "temperature": 0,
    }
    print(repr(client.chat.completions.parse(**request).choices[0].message.parsed))

    with client.chat.completions.stream(**request) as stream:
        for event in stream:
            if event.type == "content.delta" and event.parsed:
                print(event.parsed)


if __name__ == "__main__":
    main(*sys.argv[1:])
