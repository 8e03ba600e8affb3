"""`bound_errors` and `--max-error`."""

import csv
import json
import math
import random
from decimal import Decimal

import httpx
import pydantic
import pytest
from scipy.stats import binom

from benchmarks.client.error_bound import CASES, FAILED, real, simulate
from structgen import InputError, Result, ServerError, bound_errors
from structgen.client.batch.journal import Journal
from structgen.client.batch.write.output import OutputFile
from structgen.client.seen import seen_digest
from structgen.tuning import Tuning
from tests.client.fake_server import SCHEMA, document_of, failure, reply
from tests.client.reviewing import run_review


def result(value, confidence=0.9):
    return Result(value, [{"pointer": "", "confidence": confidence}])


def test_the_bound_fails_in_at_most_one_job_of_twenty():
    runs = [simulate(case, jobs=150, rows=300, labels=60, max_error=0.2, seed=0) for case in CASES]
    assert sum(run["jobs"] for run in runs) >= 1000
    assert max(run["failed_%"] for run in runs) <= 5
    assert runs[0]["kept_%"] > 60  # Flagging everything would never fail.


def test_the_benchmark_judges_a_real_job_on_its_unlabelled_rows():
    rows = [(FAILED if n < 10 else 0.5 if n < 25 else 0.9, n >= 25, str(n)) for n in range(100)]
    figures = real(rows, samples=20, labels=60, max_error=0.1, seed=0)
    assert (figures["proved_%"], figures["unlabelled_kept_wrong_%"], figures["best_threshold_keeps_%"]) == (100, 0, 75)
    assert figures["unlabelled_kept_%"] == pytest.approx(75, abs=3)


@pytest.mark.parametrize(("size", "max_error"), [(58, 0.05), (59, 0.05), (200, 0.05), (200, 0.1), (3000, 0.3)])
def test_with_one_confidence_it_is_the_exact_binomial_test(size, max_error):
    too_many = int(binom.ppf(0.05, size, max_error))
    for wrong in range(max(0, too_many - 1), too_many + 1):
        bound = bound_errors([0.7] * size, [False] * wrong + [True] * (size - wrong), max_error)
        assert bound.threshold == (0.7 if wrong < too_many else math.inf)


def test_the_lowest_threshold_is_found_despite_sure_records_that_are_wrong():
    confidences = [number / 400 for number in range(400)]
    bound = bound_errors(confidences, [80 <= number < 398 for number in range(400)], 0.05)
    assert (bound.threshold, bound.labels_kept, bound.wrong, bound.more_labels) == (0.2, 320, 2, 0)
    assert [bound.needs_review(one) for one in (0.19, 0.2, Result(error=ServerError("no")))] == [True, False, True]


def test_a_few_errors_among_the_surest_do_not_hide_that_the_whole_job_is_good():
    bound = bound_errors([number / 200 for number in range(200)], [number < 197 for number in range(200)], 0.05)
    assert (bound.threshold, bound.wrong) == (0, 3)


@pytest.mark.parametrize(("right", "wrong"), [(0, 0), (20, 0), (97, 3)])
def test_the_labels_that_it_asks_for_are_enough(right, wrong):
    bound = bound_errors([1.0] * (right + wrong + 5), [True] * right + [False] * wrong + [None] * 5, 0.05)
    assert bound.needs_review(1.0) and f" {bound.more_labels}" in str(bound)
    size = bound.labels + bound.more_labels
    for labels, is_enough in ((size, True), (size * 9 // 10, False)):
        verdicts = [number >= round(labels * wrong / (bound.labels or 1)) for number in range(labels)]
        assert bound_errors([1.0] * labels, verdicts, 0.05).is_proved == is_enough


def test_no_number_of_labels_mends_a_high_rate():
    bound = bound_errors([number / 200 for number in range(200)], [number % 5 < 4 for number in range(200)], 0.05)
    assert bound.more_labels is None and "any number of labels" in str(bound)


def test_seen_repeated_and_failed_rows_prove_nothing():
    rows = [("Café  one", 1), ("two", 1), (" two\n", 1), ("three", 2), ("three", 2), ("four", 1), ("five", None)]
    results = [*[result(1)] * 5, Result(error=ServerError("no")), result(1)]
    texts, labels = zip(*rows, strict=True)
    bound = bound_errors(results, labels, 0.5, texts=texts, seen=["Cafe\u0301 one"])
    assert (bound.labels, bound.wrong, list(bound.set_aside.values())) == (3, 2, [1, 1, 1])


def test_an_adapter_s_digests_leave_out_the_rows_that_it_was_tuned_on():
    texts = [f"text {number}" for number in range(100)]
    for trained, is_proved in ((41, True), (42, False)):
        digests = [seen_digest(text) for text in texts[:trained]]
        bound = bound_errors([0.9] * 100, [True] * 100, 0.05, texts=texts, seen=digests)
        assert (bound.is_proved, bound.labels, bound.uncovered) == (is_proved, 100 - trained, trained * is_proved)
        assert ("leaves out 41 records" in str(bound)) == is_proved


@pytest.mark.parametrize("one", [0.9, result({"a": 1})])
def test_an_empty_cell_is_no_label(one):
    bound = bound_errors([one] * 3, [None, math.nan, " "], 0.05)
    assert (bound.labels, bound.unlabelled) == (0, 3)
    assert "at least 59, of rows picked at random, and the job has 3 rows left" in str(bound)


def test_the_digest_that_adapters_store_is_fixed():
    assert seen_digest(" abc\n") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_a_partial_label_proves_no_record_right():
    bound = bound_errors([result({"a": 1, "b": [{"c": None, "d": 1}]})] * 99, [{"a": 1, "b": [{"d": 1}]}] * 99, 0.5)
    assert (bound.is_proved, bound.wrong, bound.partial_labels) == (False, 99, 99)


def test_wrong_follows_the_scoring_options():
    class Bill(pydantic.BaseModel):
        total: Decimal
        names: list[str]

    results, labels = [result(Bill(total="1.50", names=["a", "B"]))] * 9, [{"total": 1.5, "names": ["b", "a"]}] * 9
    options = {"schema": Bill, "ignore_case": True, "ignore_order": True}
    assert bound_errors(results, labels, 0.5, **options).is_proved
    for name in options:
        assert bound_errors(results, labels, 0.5, **{**options, name: None}).wrong == 9


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1], [True], 0), {}, "above 0"),
        (([1], [], 0.1), {}, "1 results but 0 labels"),
        (([1], [{"a": 1}], 0.1), {}, "True, False or None"),
        (([math.nan], [True], 0.1), {}, "from 0 to 1"),
        (([1], [True], 0.1), {"seen": ["a"]}, "needs texts"),
        (([1], [True], 0.1), {"texts": ["a"], "seen": "adapter"}, "not one string"),
        (([1], [True], 0.1), {"texts": ["a"], "seen": [("a", {})]}, r"seen\[0\] must be a string, got tuple"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(InputError, match=message):
        bound_errors(*arguments, **options)


@pytest.fixture
def job(command, server):
    """40 rows, every other one labelled. A text is its confidence, and the 8 least sure records are wrong."""
    server.answer = lambda body: reply({"echo": "x"}, float(document_of(body)))
    rows = [{"id": n, "text": str(n / 40), "gold": " " if n % 2 else {"echo": "xy"[n <= 8]}} for n in range(1, 41)]
    command.write_input(random.Random(0).sample(rows, 40))
    return command


BOUND = ("--expected", "gold", "--max-error", 0.25)


def flagged(records):
    return sorted(int(record["id"]) for record in records if record["review"] in (True, "true"))


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "-"])
def test_every_format_ends_with_the_proved_flags(job, capsys, name):
    assert job.run(*BOUND, "-o", name if name == "-" else job.folder / name) == 0
    out, err = capsys.readouterr()
    lines = (out if name == "-" else (job.folder / name).read_text(encoding="utf-8-sig")).splitlines()
    records = list(csv.DictReader(lines) if name == "out.csv" else map(json.loads, lines))
    assert (len(records), flagged(records)) == (40, list(range(1, 9)))
    assert "8 below confidence 0.225 and flagged" in err and "of 20 labels, 16 reach it, with 0 wrong" in err


def test_a_rerun_flags_anew_without_the_model(job, server, capsys):
    job.run()
    for more, count in ((BOUND, 8), ((*BOUND, "--min-confidence", 0.3), 11), ((*BOUND, "--max-error", 0.01), 40)):
        assert job.run(*more) == 0
        assert flagged(job.records()) == list(range(1, count + 1))
    assert len(server.bodies) == 40
    assert "every record is flagged" in capsys.readouterr().err


def test_nothing_is_unflagged_before_the_proof(job, server, monkeypatch):
    monkeypatch.setattr(OutputFile, "finish", lambda *arguments: None)  # As after a kill.
    job.run(*BOUND)
    assert len(flagged(job.records())) == 40


def test_a_run_that_stops_is_bounded_by_the_labels_that_it_reached(job, server, capsys):
    answer = server.answer
    server.answer = lambda body: answer(body) if len(server.bodies) <= 10 else failure(401)
    assert job.run(*BOUND, "--concurrency", 1) == 2
    assert len(flagged(job.records())) == len(job.records()) == 10
    assert "cannot prove" in capsys.readouterr().err


def test_examples_are_no_evidence(job, capsys):
    examples = job.folder / "examples.jsonl"
    examples.write_text(
        "".join(json.dumps({"text": f"{n / 40} ", "value": {"echo": "x"}}) + "\n" for n in range(20, 41))
    )
    job.run(*BOUND, "--examples", examples)
    assert len(flagged(job.records())) == 40
    err = capsys.readouterr().err
    assert "11 labels set aside: the model has seen the text" in err and "has seen 11 of the 20 scored" in err


def review(job, is_chosen):
    journal = Journal(job.folder / "out.jsonl.state")
    for number, (row, _, _) in enumerate(list(journal.judged()), 1):
        if is_chosen(row.id):
            journal.verdicts.save(number, {"echo": "y"}, "confidence")
    journal.close()


def test_correcting_the_mismatches_does_not_make_the_rest_right(job, server, capsys):
    server.answer = lambda body: reply({"echo": "x"}, 0.9)
    job.run(*BOUND)
    review(job, lambda row_id: row_id in (2, 4, 6, 8))
    job.run(*BOUND)
    assert len(flagged(job.records())) == 36
    assert capsys.readouterr().err.count("20 labels counted, with 4 wrong") == 2


def test_reviewing_the_least_sure_leaves_the_proof_of_the_rest(job, capsys):
    job.run()
    review(job, lambda row_id: row_id <= 8)
    job.run(*BOUND)
    assert flagged(job.records()) == []
    err = capsys.readouterr().err
    assert "of 16 labels, 16 reach it" in err and "8 labels set aside: the row was reviewed" in err


@pytest.mark.parametrize(
    ("origin", "count", "message"), [("audit", 0, "of 20 labels"), ("confidence", 20, "no labels")]
)
def test_of_the_verdicts_only_an_audit_s_count(job, capsys, origin, count, message):
    job.run()
    journal = Journal(job.folder / "out.jsonl.state")
    for number in journal.audit(20) if origin == "audit" else journal.least_sure_first()[:20]:
        journal.verdicts.save(number, {"echo": "x"}, origin)
    journal.close()
    assert run_review(job.output, "--export", job.folder / "labels.jsonl") == 0
    for labels in ((), ("--expected", job.folder / "labels.jsonl")):
        job.run("--max-error", 0.25, *labels)
        assert len(flagged(job.records())) == (2 * count if labels else count)  # No row of a new job is reviewed.
        err = capsys.readouterr().err
        assert message in err and ("20 labels set aside: the row was reviewed" in err) == bool(count)
        for name in ("out.jsonl", "out.jsonl.state"):  # A new job knows the verdicts only from their export.
            (job.folder / name).unlink()


def test_the_rows_that_the_served_adapter_was_tuned_on_are_no_evidence(job, server, capsys):
    trained_on = [seen_digest(str(n / 40)) for n in (39, 40)]
    tuning = Tuning("fake", None, {}, SCHEMA, [], None, 1000, {}, trained_on, "")
    info = {"model_path": "fake", "max_model_len": 9000, "default_lora": "a", "tunings": {"a": tuning.to_json()}}
    handle = server.handle
    server.handle = lambda sent: httpx.Response(200, json=info) if "model_info" in sent.url.path else handle(sent)
    server.answer = lambda body: reply({"echo": "x"}, float(body["messages"][-1]["content"]))
    job.run(*BOUND)
    err = capsys.readouterr().err
    assert "of 19 labels, 15 reach it" in err and "leaves out 2 records whose text the model has seen" in err
