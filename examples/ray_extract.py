"""Turn a CSV file of messages into Parquet files of records with Ray Data. It needs the `ray` extra.

    python examples/ray_extract.py examples/orders/orders.csv records/              # starts a Ray on this machine
    python examples/ray_extract.py orders.csv records/ --ray-address auto --workers 8

The messages are in the column `text`.
"""

import argparse
from pathlib import Path
from typing import Literal

import ray.data
from pydantic import BaseModel, Field

from structgen import Verbatim
from structgen.ray_data import extract_dataset, ray_cluster


class Order(BaseModel):
    customer: Verbatim = Field(max_length=40, description="The name of the person who orders")
    quantity: int = Field(ge=1, le=9999, description="How many items are ordered")
    payment: Literal["card", "cash", "bank transfer"] | None


def main():
    parser = argparse.ArgumentParser(description="Extract orders with Ray Data.")
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--ray-address")
    args = parser.parse_args()

    with ray_cluster(args.ray_address):
        # Materialized first, so that reading needs no CPU beside the workers'.
        messages = ray.data.read_csv(str(args.source.resolve())).repartition(4 * args.workers).materialize()
        records = extract_dataset(messages, Order, model=args.model, workers=args.workers).materialize()
        records.write_parquet(str(args.destination.resolve()))
        print(f"Wrote {records.count()} rows to {args.destination}")


if __name__ == "__main__":
    main()
