"""What decodes works from `Lowered` alone, and never reads a schema."""

import json
import pickle

import pytest

from structgen_grammars import Constraint, GrammarCompiler, UnsatisfiableSchemaError
from structgen_grammars.matching.memo.matcher import MaskMemo, MemoMatcher
from structgen_grammars.schema.read.document import SchemaDocument
from structgen_grammars.schema.read.reader import SchemaReader
from tests.grammars.matching.budget.drawing import least_budget
from tests.grammars.schema.texts import array_of, object_of, takes

PERSON = object_of({"name": {"$ref": "#/$defs/name"}, "age": {"type": "integer"}}) | {
    "$defs": {"name": {"type": "string", "minLength": 2}}
}
QUOTE = {"type": "string", "x-verbatim": "words"}
DUE = object_of({"due": {"anyOf": [QUOTE | {"format": "date"}, {"type": "null"}]}})


@pytest.fixture
def handed_over(byte_vocabulary, monkeypatch):
    """Lowers as a worker does, forbids reading schemas, and binds in another compiler."""

    def bind(value, kind="json_schema", backend="auto", **options):
        worker, core = (GrammarCompiler(byte_vocabulary, backend=backend) for _ in range(2))
        sent = pickle.dumps(worker.lower(Constraint(kind, json.dumps(value)), **options))
        for reader in (SchemaDocument, SchemaReader):
            monkeypatch.setattr(reader, "__init__", lambda *_: pytest.fail("the schema was read again"))
        return core.bind(pickle.loads(sent))

    return bind


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
def test_a_budget(handed_over, backend):
    assert least_budget(handed_over(PERSON, backend=backend, for_budget=True)) == len('{"name": "ab", "age": 0}')


def test_a_budget_for_the_schemas_of_a_tag(handed_over):
    parts = [{"type": "json_schema", "json_schema": schema} for schema in (PERSON, {"const": [1]}, PERSON)]
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    assert least_budget(handed_over(tag, "structural_tag", for_budget=True)) == 24 + len("[1]") + 24


def test_each_source_closes_off_its_own_branches(handed_over):
    grammar = handed_over(DUE)
    assert bytes(grammar.matcher("Not yet known").forced_tokens()) == b'{"due": null}'
    assert takes(grammar, '{"due": "2024-02-29"}', "By 2024-02-29.")
    assert least_budget(grammar, "Not yet known") == len('{"due": null}')


def test_the_pieces_of_a_source_are_counted_for_unique_items(handed_over):
    grammar = handed_over(array_of(QUOTE, uniqueItems=True, minItems=3))
    assert takes(grammar, '["a", "1", "a1"]', "a1")
    with pytest.raises(UnsatisfiableSchemaError, match="uniqueItems"):
        grammar.matcher("a")


def test_a_long_chain_of_references(handed_over):
    steps = {str(n): object_of({"a": {"$ref": f"#/$defs/{n + 1}"}}, required=[]) for n in range(300)}
    grammar = handed_over({"$ref": "#/$defs/0", "$defs": steps | {"300": QUOTE}})
    assert takes(grammar, '{"a": {"a": {}}}', "") and least_budget(grammar, "text") == len("{}")


def test_the_memo(handed_over):
    grammar = handed_over(PERSON)
    memo = MaskMemo(grammar.vocabulary)
    for _ in range(3):
        matcher = memo.wrap(grammar.lowered, grammar.matcher())
        assert all(map(matcher.accept, b'{"name": "Ada", "age": 36}')) and matcher.is_finished()
    assert isinstance(matcher, MemoMatcher) and not grammar.lowered.spaces


def test_the_disk_cache_keeps_what_the_memo_needs_and_no_pickle(byte_vocabulary, tmp_path):
    def lower(schema, **options):
        compiler = GrammarCompiler(byte_vocabulary, cache_dir=tmp_path)
        return compiler.lower(Constraint("json_schema", json.dumps(schema)), **options)

    assert lower(PERSON) == lower(PERSON) and lower(PERSON).sites
    assert lower(PERSON, for_budget=True).spaces and lower(DUE).spaces and lower(DUE).needs_source
    assert len(list(tmp_path.iterdir())) == 1
