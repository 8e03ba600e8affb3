"""A job under way: slow documents, limits of time and tokens, a server that changes, and the dry run."""

import json
import re

import httpx
import pytest

from structgen.client.batch import progress
from structgen.engine.errors import RequestError
from structgen.engine.wire.requests import GenerateRequest
from structgen.engine.wire.validation import parse
from structgen.tuning import Tuning
from tests.client.batch.test_resume import CLEAN, TEXTS, start
from tests.client.fake_server import SCHEMA, count_tokens, document_of, echo, failure, reply
from tests.server.live import wait_until

LONG = "A stuck sentence. " * 400


def test_behind_a_stuck_document_the_rest_are_stored_and_survive_a_kill(command, server):
    server.answer = lambda body: server.stall() if "stuck" in document_of(body) else echo(body)
    server.context = 400
    command.write_input([{"id": "first", "text": LONG}, *TEXTS[:99]])
    log = command.folder / "out.jsonl.state-wal"
    with start(command) as process:
        wait_until(
            lambda: log.exists() and all(f'"echo": "{text}"'.encode() in log.read_bytes() for text in TEXTS[90:99])
        )
        process.kill()
    server.answer, server.bodies = echo, []
    assert command.run() == 0
    assert command.echoes()[1:] == CLEAN[:99] and command.echoes()[0][0] == "first"
    assert len([text for text in server.documents if "stuck" not in text]) <= 8  # Those in flight at the kill.


@pytest.mark.parametrize("to_stdout", [False, True])
def test_a_slow_first_row_leaves_the_output_in_order(command, server, capsys, to_stdout):
    def answer(body):
        wait_until(lambda: document_of(body) != TEXTS[0] or len(server.bodies) == 60)
        return echo(body)

    server.answer = answer
    command.write_input([*TEXTS[:30], {"id": "bad"}, *TEXTS[30:60]])
    assert command.run("--concurrency", 2, *["-o", "-"] * to_stdout) == 1
    lines = (capsys.readouterr().out if to_stdout else command.output.read_text()).splitlines()
    assert [json.loads(line)["id"] for line in lines] == [*TEXTS[:30], "bad", *TEXTS[30:60]]


def test_a_job_that_stops_gives_standard_output_what_was_waiting(command, server, capsys):
    answers = {"a": server.stall, "d": lambda: failure(401)}
    server.answer = lambda body: answers.get(document_of(body), lambda: echo(body))()
    command.write_input("abcd")
    assert command.run("--concurrency", 2, "-o", "-") == 2
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] in (["b"], ["b", "c"])


def test_a_document_that_outlasts_the_timeout_fails_alone_once_and_is_tried_again(command, server):
    server.answer = lambda body: server.stall()
    command.write_input("a")
    assert command.run("--timeout", 1.5) == 1
    assert command.records()[0]["error"] == "line 1: not finished within --timeout (1.5 s)"
    wait_until(lambda: server.hang_ups == len(server.bodies) <= 1)
    server.answer = echo
    assert command.run() == 0


def test_a_limit_takes_the_first_rows_and_a_later_run_goes_on(command, server, capsys):
    command.write_input("abcde")
    assert command.run("--limit", 2) == command.run("--limit", 2) == 0
    assert command.echoes() == [("a", "a"), ("b", "b")] and "3 still to do" in capsys.readouterr().err
    assert command.run() == command.run("--limit", 1) == 0
    assert len(command.records()) == len(server.bodies) == 5


def test_a_steered_record_is_flagged_and_redone_under_a_higher_limit(command, server, capsys):
    def answer(body):
        limits, answer = body["sampling_params"], echo(body)
        is_tight = limits["max_new_tokens"] < len(document_of(body))
        answer["meta_info"]["steered"] = is_tight and limits["finish_within_budget"]
        return answer

    server.answer = answer
    command.write_input(["a", "a longer one"])
    flags = ["--finish-within-budget", "--min-confidence", 0.5, "--max-new-tokens"]
    assert command.run(*flags, 5) == command.run(*flags, 5) == 0
    assert [record["review"] for record in command.records()] == [False, True]
    assert "1 steered" in capsys.readouterr().err
    assert command.run(*flags, 50) == 0
    assert server.documents[2:] == ["a longer one"] and "steered" not in capsys.readouterr().err


def test_a_cut_off_record_keeps_its_text_and_finished_fields(command, server):
    cut = '{"total": 12.50, "echo": "a long'
    server.answer = lambda body: reply(cut, finish="length")
    command.write_input("a")
    assert command.run() == 1
    (record,) = command.records()
    assert '"value": {"total": 12.50}' in command.output.read_text() and "cut off" in record["error"]
    assert [report["pointer"] for report in record["fields"]] == ["/total"]
    assert record["cut_text"] == cut


def tuned(digest):
    tuning = Tuning("fake", None, {}, SCHEMA, [], None, 2048, {}, [], weights_digest=digest)
    return {"default_lora": "mine", "tunings": {"mine": tuning.to_json()}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"model_path": "other"}),
        ({"weight_version": "default"}, {"weight_version": "v2"}),
        (tuned("a" * 64), tuned("b" * 64)),
        (tuned("a" * 64), {}),
    ],
)
def test_no_record_of_a_model_that_took_the_servers_place_is_stored(command, server, capsys, before, after):
    def answer(body):
        if len(server.bodies) > 20:
            server.info = after
        return reply({"echo": "first" if server.info is before else "second"})

    server.answer, server.info = answer, before
    command.write_input(TEXTS[:60])
    assert command.run("--concurrency", 4) == 2
    assert "the server now has the model" in capsys.readouterr().err
    assert {echoed for _, echoed in command.echoes()} == {"first"}
    assert command.run() == 2
    assert "another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "response",
    [
        httpx.Response(404, text="<h1>Not Found</h1>"),
        httpx.Response(404, json={"error": {"message": "File Not Found", "code": 404}}),
        httpx.Response(302, text="Moved", headers={"Location": "/login"}),
        httpx.Response(200, text="<!doctype html>"),
        httpx.Response(200, json={"model_path": "of another server"}),
        httpx.Response(200, json=[]),
        httpx.Response(400, text="Bad Request"),
    ],
)
def test_a_server_that_is_not_structgen_is_named_and_costs_no_record(command, server, capsys, response):
    command.write_input("a")
    command.run()
    server.handle = lambda request: response
    assert command.run("--overwrite") == 2
    assert "is not a structgen server" in capsys.readouterr().err
    assert command.echoes() == [("a", "a")]


def test_a_proxy_that_passes_only_generate_is_still_structgen(command, server):
    with pytest.raises(RequestError) as no_prompt:
        parse(GenerateRequest, {}).chosen_field()

    def handle(request, passed=server.handle):
        if request.url.path != "/generate":
            return httpx.Response(404, text="No")
        return httpx.Response(400, json=no_prompt.value.to_dict()) if request.content == b"{}" else passed(request)

    server.handle = handle
    command.write_input("a")
    assert command.run() == 0


def test_the_bar_moves_within_a_long_document_and_goes_by_its_size(command, server, monkeypatch):
    bars, seen = [], []
    monkeypatch.setattr(
        progress.Progress, "show", lambda self, show=progress.Progress.show: bars.append(self) or show(self)
    )
    server.answer = lambda body: (
        seen.append((bars[0].documents, bars[0].tokens / bars[0].workload.tokens)) or echo(body)
    )
    command.write_input(["short", {"id": "long", "text": LONG}])
    assert command.run("--chunk-tokens", 200, "--concurrency", 1) == 0
    documents, shares = zip(*seen[1:], strict=True)
    assert set(documents) == {1} and shares[0] < 0.1 and shares[-1] > 0.85 and list(shares) == sorted(set(shares))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_dry_run_counts_and_times_and_touches_nothing(command, server, capsys):
    texts = [f"{text} " * (n + 1) + "end" for n, text in enumerate(TEXTS[:30])]
    command.write_input([*({"id": n, "text": text} for n, text in enumerate(texts)), {"id": "bad"}])
    before = contents(command.folder)
    assert command.run("--dry-run", "--concurrency", 4, "-o", command.folder / "new" / "out.csv") == 0
    report = capsys.readouterr().out
    tokens = sum(count_tokens([{"content": text}]) - 4 for text in texts)
    assert "1 that cannot be read, 30 to extract" in report and f"about {tokens:,} tokens" in report
    assert re.search(r"A sample of 4 took .*\n.*takes about", report) and len(server.bodies) == 4
    assert contents(command.folder) == before
    command.run("--limit", 10)
    before = contents(command.folder)
    assert command.run("--dry-run") == command.run("--dry-run", "--overwrite") == 0
    assert re.findall(r"(\d+) stored already", capsys.readouterr().out) == ["10", "0"]
    assert command.run("--dry-run", "--instructions", "New.") == 2
    assert contents(command.folder) == before
