import pytest
import torch
import transformers

from structgen.models import ModelError
from structgen.models.tokenizer import load_tokenizer
from tests.models import tiny
from tests.models.driver import SEQUENCES, assert_close

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A receipt from the bakery.", "猫", "Two coffees and a croissant came to nine euros, paid by card. " * 5]


def embed(path, texts, **options):
    return tiny.load(path, is_embedding=True, **options).embed(load_tokenizer(str(path))(texts).input_ids).cpu()


@pytest.fixture(scope="module")
def minilm():
    return pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu")


def test_minilm_matches_sentence_transformers(minilm):
    assert_close(embed(MINILM, TEXTS), minilm.encode(TEXTS, convert_to_tensor=True), tolerance=1e-5)
    model = tiny.load(MINILM, is_embedding=True)
    assert (model.context_length, model.kv_bytes_per_token) == (minilm.max_seq_length, 0)


def test_every_pooling_mode_and_a_dense_layer_match_sentence_transformers(minilm, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    pooling = type(minilm[1])(384, ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"))
    reference = type(minilm)(modules=[minilm[0], pooling, Dense(6 * 384, 8)], device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    assert_close(embed(tmp_path, TEXTS), reference.encode(TEXTS, convert_to_tensor=True))
    assert tiny.load(tmp_path, is_embedding=True).context_length == reference.max_seq_length == 256


def test_a_causal_model_without_pooling_files_gives_its_last_token_at_unit_length(saved):
    folder, reference = saved("qwen3")
    with torch.no_grad():
        last = torch.stack([reference.model(torch.tensor([ids]))[0][0, -1] for ids in SEQUENCES])
    assert_close(tiny.load(folder, is_embedding=True).embed(SEQUENCES).cpu(), last / last.norm(dim=1, keepdim=True))


def test_roberta_takes_a_prompt_of_its_context_length_and_is_deterministic(tmp_path):
    transformers.RobertaConfig(**tiny.GROUPED | {"pad_token_id": 1}).save_pretrained(tmp_path)
    model = tiny.load(tmp_path, is_embedding=True, load_format="dummy", deterministic=True)
    assert model.context_length == 126
    assert torch.equal(model.embed([[5] * 126, SEQUENCES[0]])[1], model.embed(SEQUENCES[:1])[0])


def test_a_generating_model_gives_no_embeddings(saved):
    with pytest.raises(ModelError, match="--is-embedding"):
        tiny.load(saved("llama")[0]).embed(SEQUENCES)
