"""Ask a running server (`make serve`) for JSON, then stream a reply that fits a regex."""

import sys

from structgen import Client

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "country": {"type": "string"}, "is_capital": {"type": "boolean"}},
    "required": ["city", "country", "is_capital"],
}

with Client(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000") as client:
    reply = client.generate("Facts about Lisbon, as JSON:\n", {"json_schema": CITY, "temperature": 0})
    print(reply["text"], "valid:", reply["meta_info"]["valid"])

    colours = {"regex": r" [a-z]+, [a-z]+ and [a-z]+\.", "temperature": 0}
    for event in client.generate("The colours of the French flag are", colours, stream=True):
        print(event["text"])
