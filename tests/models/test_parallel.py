"""Two ranks over gloo. A process is slow to start, so tests that need one check several things."""

import os
import signal

import psutil
import pytest
import torch

from structgen.models import ModelError
from structgen.models.options import ModelOptions
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits
from tests.models.ranks import run_on_two_ranks


@pytest.fixture
def two_ranks():
    models = []

    def load(folder, **options):
        models.append(tiny.load(folder, tp_size=2, device="cpu", **options))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in ("gpt2", "dbrx")])
def test_each_familys_shards_add_up(saved, family, tmp_path):
    folder, reference = saved(family)
    for found in run_on_two_ranks(ModelOptions(str(folder), tp_size=2), tmp_path):
        assert_close(found, reference_logits(reference, SEQUENCES[2:]))


def test_two_fused_ranks_equal_one_with_adapters_and_edits_until_one_dies_in_mid_pass(saved, two_ranks, tmp_path):
    folder, reference = saved("llama")
    tiny.save_peft_adapter(reference, tmp_path, r=2, target_modules="all-linear")
    options = {"lora_paths": {"a": str(tmp_path)}, "deterministic": True}
    one, two = tiny.load(folder, device="cpu", **options), two_ranks(folder, **options)
    assert 2 * two.kv_bytes_per_token == one.kv_bytes_per_token
    mixed = Driver(two, adapters=[0, -1, 0]).run()
    assert_close(mixed, Driver(one, adapters=[0, -1, 0]).run())
    assert_close(Driver(two, SEQUENCES[:1], [0]).run([(37,)]), mixed[:1], tolerance=0)

    assert two.apply(lambda model: len(model.model.layers[0].self_attn.k_proj.weight)) == [16, 16]
    leader = os.getpid()
    with pytest.raises(ModelError, match="rank 1: ZeroDivisionError"):
        two.apply(lambda model: 1 / (os.getpid() == leader))
    for model in (one, two):
        model.apply(lambda model: setattr(model.model.layers[0].mlp, "forward", torch.sin))
    assert_close(Driver(two, adapters=[0, -1, 0]).run(), Driver(one, adapters=[0, -1, 0]).run())

    def die(*_):
        if os.getpid() != leader:
            os.kill(os.getpid(), signal.SIGKILL)

    two.apply(lambda module: module.model.layers[1].register_forward_pre_hook(die).id)
    with pytest.raises(ModelError, match="rank 1 was killed by signal 9"):
        Driver(two).run()
    with pytest.raises(ModelError, match="rank 1 was killed by signal 9"):
        two.check_alive()


def test_a_failed_start_leaves_no_process(saved, two_ranks, tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(ModelError, match="adapter 'a'"):
        two_ranks(saved("llama")[0], lora_paths={"a": str(tmp_path)})
    assert set(psutil.Process().children()) <= before


def test_a_family_without_a_plan_is_refused(saved, two_ranks):
    with pytest.raises(ModelError, match="no sharding plan for gpt2"):
        two_ranks(saved("gpt2")[0])
