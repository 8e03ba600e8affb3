import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from structgen_grammars import Constraint, GrammarCompiler, GrammarError, UnsupportedSchemaError, disk_cache
from structgen_grammars.backends import select
from tests.grammars.driving import admits

CONSTRAINTS = [
    (Constraint("json_schema", '{"type": "boolean"}'), "true"),
    (Constraint("regex", "a+b"), "aab"),
    (Constraint("ebnf", 'root ::= "a" root | "b"'), "aab"),
]


def record(*names):
    return {"type": "object", "properties": {name: {"type": "null"} for name in names}, "required": list(names)}


def forbid_lowering(monkeypatch):
    monkeypatch.setattr(select, "lower", lambda *_: pytest.fail("it was lowered again"))


def test_importing_and_compiling_loads_no_model_library():
    program = (
        "import sys; from structgen_grammars import *; compiler = GrammarCompiler(Vocabulary.of_bytes());"
        "compiler.json_schema({}); compiler.regex('a'); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llguidance" in loaded and not {"torch", "transformers", "xgrammar", "structgen"} & set(loaded)


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(UnsupportedSchemaError(pointer="#/not", keyword="not", cause="no", hint="Try.")))
    assert (type(error), error.keyword, str(error)) == (UnsupportedSchemaError, "not", "#/not: no. Try.")


@pytest.mark.parametrize(
    "options", [{"whitespace": "any"}, {"key_order": "sorted"}, {"extra_keys": "no"}, {"after": ""}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(GrammarError, match=f"{next(iter(options))} must be"):
        Constraint("json_schema", "{}", **options)


@pytest.mark.parametrize(("constraint", "text"), CONSTRAINTS)
def test_one_compiler_binds_what_another_lowered(byte_vocabulary, constraint, text):
    first = GrammarCompiler(byte_vocabulary)
    second, lowered = pickle.loads(pickle.dumps((first, first.lower(constraint))))
    assert admits(second.bind(lowered), text)
    assert second.bind(lowered) is second.compile(constraint)


def test_a_copied_vocabulary_spells_tokens_before_it_builds_anything(byte_vocabulary):
    spellings = byte_vocabulary.text_bytes
    copied = pickle.loads(pickle.dumps(byte_vocabulary))
    assert copied.text_bytes == spellings and "native" not in vars(copied)
    assert copied.encode(b"ab") == [97, 98]


def test_schemas_that_differ_only_in_order_keep_their_own(compiler):
    for names in (("why", "answer"), ("answer", "why")):
        tokens = compiler.json_schema(record(*names)).matcher().accept_forced()
        assert tuple(json.loads(b"".join(map(compiler.vocabulary.token_bytes, tokens)))) == names


def test_the_cache_is_bounded_in_bytes_and_keeps_what_is_used(byte_vocabulary):
    compiler = GrammarCompiler(byte_vocabulary, cache_bytes=4 << 20)
    favourite, forgotten = compiler.json_schema(record("a")), compiler.json_schema(record("b"))
    for index in range(60):
        compiler.json_schema(record(f"field{index}"))
        assert compiler.json_schema(record("a")) is favourite
        assert 0 < compiler.cached_bytes <= 4 << 20
    assert compiler.json_schema(record("b")) is not forgotten


def test_threads_share_a_compiler_and_its_grammars(byte_vocabulary):
    compiler = GrammarCompiler(byte_vocabulary, cache_bytes=1 << 20)

    def work(index):
        return admits(compiler.json_schema(record(str(index % 5))), f'{{"{index % 5}": null}}')

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(60)))


@pytest.mark.parametrize(("constraint", "text"), CONSTRAINTS)
def test_lowered_work_outlives_the_compiler(byte_vocabulary, tmp_path, monkeypatch, constraint, text):
    lowered = GrammarCompiler(byte_vocabulary, cache_dir=tmp_path / "new").lower(constraint)
    forbid_lowering(monkeypatch)
    grammar = GrammarCompiler(byte_vocabulary, cache_dir=tmp_path / "new").compile(constraint)
    assert grammar.lowered == lowered and admits(grammar, text)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-5], lambda data: data.replace(b"true", b"null"), lambda data: b"x" + data],
)
def test_a_damaged_entry_is_a_miss_and_is_repaired(byte_vocabulary, tmp_path, damage):
    constraint = Constraint("choice", '["true"]')
    GrammarCompiler(byte_vocabulary, backend="llguidance", cache_dir=tmp_path).lower(constraint)
    (entry,) = tmp_path.iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert admits(
        GrammarCompiler(byte_vocabulary, backend="llguidance", cache_dir=tmp_path).compile(constraint), "true"
    )
    assert entry.read_bytes() == sound


def test_an_entry_serves_only_its_own_vocabulary_back_end_and_code(
    byte_vocabulary, marked_vocabulary, tmp_path, monkeypatch
):
    for vocabulary, backend in (
        (byte_vocabulary, "auto"),
        (byte_vocabulary, "llguidance"),
        (marked_vocabulary, "auto"),
    ):
        lowered = GrammarCompiler(vocabulary, backend=backend, cache_dir=tmp_path).regex("a").lowered
    assert len(list(tmp_path.iterdir())) == 3
    assert disk_cache.DiskCache(tmp_path).get(lowered.key, lowered.constraint) == lowered
    monkeypatch.setattr(disk_cache, "version", lambda name: "another")
    assert disk_cache.DiskCache(tmp_path).get(lowered.key, lowered.constraint) is None


def test_the_folder_is_bounded_and_other_files_are_left_alone(byte_vocabulary, tmp_path):
    (tmp_path / "mine.grammar").write_text("mine")
    cache, compiler = disk_cache.DiskCache(tmp_path, max_bytes=50_000), GrammarCompiler(byte_vocabulary)
    for index in range(40):
        cache.put(compiler.lower(Constraint("regex", str(index))))
    assert 5 < len(list(tmp_path.iterdir())) <= 13 and (tmp_path / "mine.grammar").exists()


def test_a_folder_that_goes_away_costs_only_the_caching(byte_vocabulary, tmp_path, caplog):
    compiler = GrammarCompiler(byte_vocabulary, cache_dir=tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert admits(compiler.regex("a"), "a") and "Could not write" in caplog.text


def test_a_checker_loads_a_schemas_masks_only_for_a_matcher(byte_vocabulary, monkeypatch):
    compiler, loaded, load = GrammarCompiler(byte_vocabulary), [], select.load
    monkeypatch.setattr(select, "load", lambda *arguments: loaded.append(1) or load(*arguments))
    lowered = compiler.lower(Constraint("json_schema", '{"type": "integer", "maximum": 9}'))
    checker = compiler.checker(lowered)
    assert (checker.check("7"), checker.check("10"), loaded) == (True, False, [])
    assert compiler.checker(lowered) is checker and compiler.cached_bytes > 0
    assert admits(checker, "7") and not admits(checker, "10") and loaded == [1]
    assert compiler.checker(compiler.lower(Constraint("regex", "a+"))).check("aa")
