"""The chat templates that `trl` ships, each with a small tokenizer that has its family's added tokens.

@pytest.mark.parametrize("name", NAMES)
def test_something(name):
    encoder = PromptEncoder(tokenizer_for(name))
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"  # Importing trl would take seconds.
# By how a template's name begins: the opening token, if any, and the tokens that end a reply.
_FAMILIES = {
    "qwen": (None, "<|im_end|>"),
    "gemma4": ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "gptoss": (None, "<|return|>", "<|call|>"),
    "lfm2": ("<|startoftext|>", "<|im_end|>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    "mistral": ("<s>", "</s>"),
    "phi": (None, "<|endoftext|>", "<|end|>", "<|im_end|>"),
    "deepseek": ("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
}
_CONTROL = re.compile(r"<[|\uff5c][\w▁\"]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
_MARKUP = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_UNWRITTEN = {"llama": ["<|python_tag|>"], "gptoss": ["<|constrain|>"]}  # Models write these, and templates may not.

ALL_NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if path.stem.startswith(tuple(_FAMILIES)))
# Those of Qwen, Gemma, gpt-oss, LFM2, Llama, Mistral, Phi and DeepSeek that checkpoints come with. The others are
# GLM's, and copies that trl has patched for training.
NAMES = [name for name in ALL_NAMES if "training" not in name and not name.startswith("glm")]


def template_of(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def endings_of(name):
    """The tokens that end a reply, as the model's generation_config.json would list them."""
    return _FAMILIES[_family(name)][1:]


def tokenizer_for(name):
    """A new tokenizer with the template. It adds an opening token where the family's own does."""
    from transformers import PreTrainedTokenizerFast

    template, (bos, *endings) = template_of(name), _FAMILIES[_family(name)]
    words = Tokenizer.from_str(_words())
    control = [*filter(None, [bos]), *endings, *_CONTROL.findall(template), *_UNWRITTEN.get(_family(name), [])]
    words.add_special_tokens(list(dict.fromkeys(control)))
    markup = [tag.replace("/", "") for tag in _MARKUP.findall(template)]
    words.add_tokens(list(dict.fromkeys(side for tag in markup for side in (tag, tag.replace("<", "</")))))
    if bos:
        opening = [(bos, words.token_to_id(bos))]
        words.post_processor = processors.TemplateProcessing(single=[bos, "$A"], special_tokens=opening)
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token=bos, eos_token=endings[0], chat_template=template)


def save_model(name, folder):
    """A one-layer Llama with random weights, and the template's tokenizer. Gives the folder as a string."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tokenizer_for(name)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.convert_tokens_to_ids(endings_of(name))}
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **shape, **ids))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _family(name):
    return next(family for family in _FAMILIES if name.startswith(family))


@cache
def _words():
    """Every byte, and some words and runs of punctuation, so that tokens cross the edges of values."""
    words = ByteLevelBPETokenizer()
    corpus = "system user assistant model thought analysis final commentary functions name arguments parameter\n\n"
    words.train_from_iterator([corpus, '{"a": "b"}}\n\n{"c": 1}, {"d"}]'], min_frequency=1, show_progress=False)
    return words.to_str()
