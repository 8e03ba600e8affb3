"""`structgen serve --dp-size 2` on the local Ray that it starts. The tests share it, and the last one stops it."""

import concurrent.futures
import contextlib
import csv
import ipaddress
import json
import subprocess
import sys
import threading
import time

import jsonschema
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from structgen import Client
from tests.server.launched import ROOT, LaunchedServer
from tests.server.live import events_of, wait_until
from tests.server.scripted import PROCESSORS, slow

FLAGS = [
    *("--device", "cpu", "--max-total-tokens", "16384", "--drain-timeout", "1"),
    *("--compile-workers", "1", "--compile-timeout", "60", "--logit-processors", f"script={PROCESSORS['script']}"),
]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["order", "refund"]}, "urgent": {"type": "boolean"}},
    "required": ["kind", "urgent"],
}


@pytest.fixture(scope="module")
def server(tiny_model_dir):
    with LaunchedServer(tiny_model_dir, "--dp-size", "2", *FLAGS) as server:
        try:
            yield server.wait_ready()
        finally:
            server.process.terminate()
            server.process.wait(60)


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        yield pool


def states(server):
    time.sleep(0.05)  # Each look is a call to every replica.
    return server.http.get("/server_info").json()["internal_states"]


def in_flight(server):
    return [state["in_flight"] for state in states(server)]


def wait_in_flight(server, count):
    wait_until(lambda: sum(in_flight(server)) == count, timeout_s=15)


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"structgen:{name}"]
    return {sample.labels["replica"]: sample.value for sample in samples}


def ray_address(server):
    return server.http.get("/server_info").json()["ray_address"]


def cores(server):
    found = []
    for child in server.children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "structgen.engine.ipc.main" in child.cmdline() else []
    return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def extract_while_killing(server, core, victim):
    """With no retry by the client, every record must arrive, and some by way of the server's retry."""

    def kill():
        victim.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            core.resume()

    documents = [f"Message {number}: please send my money back." for number in range(200)]
    results, retries = [], server.log().count("goes to another")
    with Client(server.url, max_retries=0) as client:
        for result in client.extract_many(documents, SCHEMA, concurrency=32):
            results.append(result)
            if len(results) == 40:
                core.suspend()  # So that requests are sure to be caught on its replica.
                threading.Timer(2, kill).start()
    assert [result.error for result in results] == [None] * 200
    for result in results:
        jsonschema.validate(result.value, SCHEMA)
    assert server.log().count("goes to another") > retries
    assert server.http.get("/health").status_code == 200


def test_both_replicas_are_reported(server):
    assert [state["replica"] for state in states(server)] == [0, 1]
    assert server.metric("num_replicas") == 2
    assert by_replica(server, "kv_pages").keys() == {"0", "1"}
    assert server.http.get("/health").status_code == server.http.get("/health_generate").status_code == 200


def test_extract_reads_a_long_text_on_the_replicas(server):
    body = {"text": "Please send my money back. " * 20, "json_schema": SCHEMA, "chunk_tokens": 60}
    whole = server.http.post("/extract", json=body).json()
    jsonschema.validate(whole["value"], SCHEMA)
    assert events_of(server.http.post("/extract", json=body | {"stream": True}))[-1]["value"] == whole["value"]
    assert server.refusal(path="/extract", text="a", json_schema={"type": "strng"})["param"] == "json_schema"


def test_ray_keeps_to_loopback_and_has_no_dashboard(server):
    children = server.children()
    assert not [child for child in children if any(word.endswith("dashboard.py") for word in child.cmdline())]
    ends = [end for child in children for one in child.net_connections() for end in (one.laddr, one.raddr) if end]
    hosts = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends}
    assert hosts and all(host.is_loopback for host in hosts), hosts


def test_a_long_stream_ends_in_the_whole_reply(server):
    body = {"text": "Once", "sampling_params": {"temperature": 0, "max_new_tokens": 300, "ignore_eos": True}}
    events = server.generate(**body, stream=True)
    assert len(events) > 200
    assert events[-1]["output_ids"] == server.generate(**body)["output_ids"]


def test_the_other_routes_work(server):
    tokens = server.http.post("/tokenize", json={"prompt": "Hello there"}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["text"] == "Hello there"
    assert server.http.post("/check", json={"json_schema": SCHEMA}).json()["ok"]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chunks = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Refund me"}],
            response_format={"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}},
            stream=True,
        )
        jsonschema.validate(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)), SCHEMA)


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_keep_their_status_and_place(server, stream):
    assert server.refusal(text="x", stream=stream, sampling_params={"top_p": 2})["param"] == "sampling_params.top_p"
    assert server.refusal(text="x", stream=stream, json_schema={"type": "nothing"})["pointer"].endswith("type")
    assert server.refusal(text="x", stream=stream, rid=["a", "b"])["param"] == "rid"
    assert "--is-embedding" in server.refusal(path="/encode", text="x")["message"]


def test_a_schema_stays_with_one_replica(server):
    before = by_replica(server, "prompt_tokens_total")
    for number in range(10):
        server.generate(text=f"Case {number}", json_schema={"enum": ["stay", "put"]})
        if number == 0:
            time.sleep(3)  # Serve's router learns where a schema went only a moment later, and shows no sign of it.
    after = by_replica(server, "prompt_tokens_total")
    assert sorted(after[replica] > before[replica] for replica in after) == [False, True]


def test_a_crowd_with_one_schema_uses_both_replicas_and_can_be_aborted(server, threads):
    body = slow()
    body["sampling_params"]["regex"] = "[a-z]{20000}"
    replies = [threads.submit(server.generate, **body) for _ in range(24)]
    wait_in_flight(server, 24)
    assert min(in_flight(server)) >= 4
    server.http.post("/abort_request", json={"abort_all": True})
    assert {reply.result()["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}


def test_an_id_is_unique_across_replicas_until_it_is_aborted(server):
    with server.http.stream("POST", "/generate", json=slow(text=["a", "b"], rid="job", stream=True)) as response:
        for rid in ("job", "job_1") * 4:
            assert "still in flight" in server.refusal(text="x", rid=rid)["message"]
        assert server.http.post("/flush_cache").status_code == 400
        server.http.post("/abort_request", json={"rid": "job"})
        assert events_of(response)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.generate(text="x", rid="job", sampling_params={"max_new_tokens": 1})["meta_info"]["id"] == "job"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_replica(server, stream):
    with server.open_request(slow(stream=stream)):
        wait_in_flight(server, 1)
    wait_in_flight(server, 0)


def test_flushing_empties_every_cache(server):
    body = {"text": "word " * 40, "sampling_params": {"max_new_tokens": 1}}
    wait_until(lambda: server.generate(**body) and all(state["cached_pages"] for state in states(server)))
    assert server.http.post("/flush_cache?timeout=20").status_code == 200
    assert [state["cached_pages"] for state in states(server)] == [0, 0]


def test_killing_one_of_two_replicas_loses_no_record(server):
    core = cores(server)[0]
    family = core.parent().children(recursive=True)
    extract_while_killing(server, core, victim=core.parent())
    wait_until(lambda: len(states(server)) == 2, timeout_s=250)
    assert not list(filter(is_running, family))


def test_ray_data_gives_every_row_a_record_or_an_error(server, tiny_model_dir, tmp_path):
    import pyarrow.parquet

    texts = [f"Ana wants {number} lamps." for number in range(23)] + [" "]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    command = [sys.executable, ROOT / "examples" / "ray_extract.py", tmp_path / "in.csv", tmp_path / "out"]
    command += ["--model", tiny_model_dir, "--ray-address", ray_address(server)]
    subprocess.run(command, check=True, timeout=280)
    *rows, blank = pyarrow.parquet.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert [row["text"] for row in rows] == texts[:-1]
    for row in rows:
        assert row["error"] is None and 0 <= row["confidence"] <= 1
        assert json.loads(row["record"])["customer"] in row["text"]
        assert json.loads(row["fields"])[0]["pointer"] == "/customer"
    assert (blank["record"], blank["error"]) == (None, "InputError: the document is empty")


def test_a_server_joins_a_cluster_and_leaves_it_as_it_was(server, tiny_model_dir):
    before = set(cores(server))
    with LaunchedServer(tiny_model_dir, "--ray-address", ray_address(server), *FLAGS) as guest:
        assert guest.wait_ready().generate(text="x", json_schema=SCHEMA)["meta_info"]["valid"]
        [added] = set(cores(server)) - before
        guest.process.terminate()
        assert guest.process.wait(60) == 0
    wait_until(lambda: not is_running(added))
    assert len(states(server)) == 2


def test_a_model_that_cannot_load_is_a_plain_error(server, tmp_path):
    with LaunchedServer(str(tmp_path), "--ray-address", ray_address(server), *FLAGS) as guest:
        assert guest.process.wait(200) == 1
        message = guest.log().rpartition("structgen serve: error: ")[2]
    assert str(tmp_path) in message and "Traceback" not in message, message


def test_an_engine_that_dies_inside_its_replica_loses_no_record(server):
    core = cores(server)[0]
    extract_while_killing(server, core, victim=core)


def test_sigterm_ends_the_requests_and_leaves_no_process(server, threads):
    reply = threads.submit(server.refusal, 503, **slow())
    wait_in_flight(server, 1)
    children = server.children()
    server.process.terminate()
    assert "shutting down" in reply.result()["message"]
    assert server.process.wait(60) == 0
    assert not list(filter(is_running, children))
    assert "Traceback" not in server.log().partition("Stopping.")[2], server.log()
