"""Turn messages into Pydantic objects, and show how sure the model was of each value and where it found it.

    python examples/extract_orders.py                          # loads the model in this process
    python examples/extract_orders.py http://127.0.0.1:30000   # uses a server

The messages in orders/ are made up: model-written and model-labelled.
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

import structgen
from structgen import Client, Verbatim


class Order(BaseModel):
    customer: Verbatim = Field(max_length=40, description="The name of the person who orders")
    quantity: int = Field(ge=1, description="How many items are ordered")
    city: Verbatim | None = Field(max_length=40, description="The city to deliver to")
    payment: Literal["card", "cash", "bank transfer"] | None


def show_orders(target):
    with (Path(__file__).parent / "orders" / "orders.csv").open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    with Client(target) as client:
        for text, result in zip(texts, client.extract_many(texts, Order), strict=True):
            print(f"\n{text}\n  {result.error or result.value!r}")
            for field in result.fields:
                source = f", copied from {field['source_span']}" if "source_span" in field else ""
                print(f"    {field['pointer']:<10} confidence {field['confidence']:.2f}{source}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        show_orders(sys.argv[1])
    else:
        with structgen.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
            show_orders(engine)
