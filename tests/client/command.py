"""Running `structgen extract` in a folder of its own."""

import argparse
import json

from structgen.cli import extract
from tests.client.fake_server import SCHEMA


class Command:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.output = folder / "out.jsonl"
        self.write_schema(SCHEMA)

    def write_schema(self, schema):
        (self.folder / "schema.json").write_text(json.dumps(schema))

    def write_input(self, rows):
        """A row is a record, or a text, which then is also its id."""
        records = ({"id": row, "text": row} if isinstance(row, str) else row for row in rows)
        (self.folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    def arguments(self, *more, source="in.jsonl"):
        target = [] if "--model" in more else ["--url", self.url]
        files = [self.folder / source, "--schema", self.folder / "schema.json", "-o", self.output]
        return [*map(str, files), *target, *map(str, more)]

    def run(self, *more, **source):
        parser = argparse.ArgumentParser()
        extract.add_arguments(parser)
        return extract.run(parser.parse_args(self.arguments(*more, **source)))

    def records(self):
        return [json.loads(line) for line in self.output.read_text(encoding="utf-8").splitlines()]

    def echoes(self):
        return [(record["id"], record["value"] and record["value"]["echo"]) for record in self.records()]
