"""Fixtures that every area's tests share."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.models_used import SMOL

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tests run models beside other processes, where torch's threads must not spin for long. See host/torch_defaults.py.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# A shell's background job ignores Ctrl-C, and so would the commands that tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

LONGEST_FILES = ("test_on_ray.py", "test_tune.py", "test_wheels.py")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("STRUCTGEN_DATA")
    if not folder:
        pytest.skip("STRUCTGEN_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture(scope="module")
def guessing_pays():
    """Steps count as dear and tokens as cheap."""
    from tests.engine.core.step_costs import set_step_cost

    with pytest.MonkeyPatch.context() as patch:
        set_step_cost(patch, fixed_s=60.0, token_s=0.2)
        yield


@pytest.fixture(scope="session")
def tiny_model_dir(tmp_path_factory, tokenizer):
    """A saved two-layer Llama with random weights and SmolLM2's tokenizer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        initializer_range=0.2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    folder = tmp_path_factory.mktemp("tiny-llama")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
