"""A server of a two-layer Llama with random weights, whose steps are quick enough to strain the rest."""

from transformers import AutoTokenizer, LlamaConfig

from tests.models_used import SMOL
from tests.server.launched import LaunchedServer

CONTEXT = 32768


def launch_tiny(folder, *flags, **options):
    """The model is written into the folder. `options` are those of LaunchedServer."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **shape, **ids).save_pretrained(folder)
    return LaunchedServer(folder, "--load-format", "dummy", "--random-seed", "0", *flags, **options)
