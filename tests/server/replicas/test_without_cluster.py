"""What can be shown without starting Ray."""

import contextlib
import sys

import pytest

from structgen import InputError
from structgen.cli.main import main
from structgen.engine.errors import ConfigError, RequestError
from structgen.engine.wire.requests import GenerateOptions, GenerateRequest
from structgen.engine.wire.validation import parse
from structgen.ray_data import extract_dataset
from structgen.server.replicas.affinity import MOST_PINNED, Affinity, group_of
from structgen.server.replicas.request_ids import RequestIds
from structgen_grammars import Constraint


def request(**body):
    return parse(GenerateRequest, {"text": "x", **body})


@pytest.mark.parametrize("flags", [["--dp-size", "2"], ["--ray-address", "auto"]])
def test_a_missing_ray_names_the_flag_and_the_extra(flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("structgen.cli.serve.log_to_stderr", lambda level: None)
    assert main(["serve", *flags]) == 2
    message = capsys.readouterr().err
    assert f"{flags[0]}: needs Ray" in message and "pip install '.[ray]'" in message


def test_the_stage_names_the_extra_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"):
        extract_dataset(None, {}, model="any")


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"workers": 0}, InputError, "workers"),
        ({"engine_flags": {"dtipe": "half"}}, ConfigError, "dtipe"),
        ({"engine_flags": {"device": "cuda:1"}}, ConfigError, "device"),
        ({"sampling_params": {"regex": "a"}}, InputError, "regex"),
    ],
)
def test_the_stage_refuses_faulty_arguments_before_it_runs(arguments, error, named):
    with pytest.raises(error, match=named):
        extract_dataset(None, {}, model="any", **arguments)


def test_a_constraint_has_one_group_wherever_it_stands():
    plain, schema = GenerateOptions(), '{"type": "integer"}'
    groups = {
        group_of(request(json_schema=schema), plain),
        group_of(request(sampling_params={"json_schema": schema}), plain),
        group_of(request(text=["x"], sampling_params=[{"json_schema": schema}]), plain),
        group_of(request(), GenerateOptions(constraint=Constraint("json_schema", schema))),
    }
    assert len(groups) == 1 and groups != {""}
    assert group_of(request(), plain) == ""
    assert len({group_of(request(json_schema={"const": number}), plain) for number in range(20)}) > 10


def test_only_so_many_requests_are_pinned():
    affinity = Affinity(num_replicas=2)
    with contextlib.ExitStack() as held:
        pins = [held.enter_context(affinity.pin(group)) for group in "abc" for _ in range(MOST_PINNED + 1)]
    assert [pins.count(group) for group in "abc"] == [MOST_PINNED, MOST_PINNED, 0]
    with affinity.pin("c") as pin:
        assert pin == "c"


def test_a_refused_claim_takes_nothing_and_an_abort_spares_a_later_request():
    ids = RequestIds(max_batch_size=8)
    with ids.claim(request(rid="a", sampling_params={"n": 2})):
        with pytest.raises(RequestError, match="a_1"), ids.claim(request(text=["x", "y"], rid=["b", "a_1"])):
            pass
        assert ids.snapshot(None).keys() == {"a", "a_0", "a_1"}
        claim = ids.snapshot("a")["a"]
        assert ids.holds("a", claim)
    with ids.claim(request(rid="a")):
        assert not ids.holds("a", claim)
