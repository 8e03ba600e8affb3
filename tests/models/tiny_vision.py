"""Tiny random models of the Qwen and Gemma families that take images, with their processors and chat templates."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from structgen.models.images import load_image_encoder
from tests.models import tiny
from tests.real_templates import template_of

# Every tokenizer here has these tokens, in this order, then the bytes of ASCII, then runs of newlines.
_ROLES = ["pad", "bos", "eos", "turn", "boi", "eoi", "image", "video", "audio", "boa", "eoa"]
_IDS = {role: index for index, role in enumerate(_ROLES)}
_SPELLINGS = {
    "qwen": "<pad> <s> <|im_end|> <|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <a> <b> <c>",
    "gemma3": "<pad> <bos> <end_of_turn> <start_of_turn> <start_of_image> <end_of_image> <image_soft_token> "
    "<v> <a> <b> <c>",
    "gemma4": "<pad> <bos> <turn|> <|turn> <|image> <image|> <|image|> <|video|> <|audio|> <|audio> <audio|>",
}
_TEXT = tiny.GROUPED | {"max_position_embeddings": 512}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN_VISION = _PATCHES | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]}
_WINDOWS = {"sliding_window": tiny.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_GEMMA4 = _TEXT | _WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCAB}
_GEMMA4_VISION = _SIGLIP | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pooling_kernel_size": 2,
    "position_embedding_size": 256,
    "initializer_range": 0.1,
}


def _text_of(family):
    return tiny.FAMILIES[family][1] | {"max_position_embeddings": 512}


# Case name -> (transformers' model type, trl's template, text config, vision config).
FAMILIES = {
    "qwen2_vl": ("qwen2_vl", "qwen2_5_vl", _TEXT | _MROPE, _PATCHES | {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        "qwen2_5_vl",
        _TEXT | _MROPE,
        _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("qwen3_vl", "qwen3_vl", _TEXT | _MROPE | {"num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_vl", _text_of("qwen3_moe") | _MROPE, _DEEPSTACK),
    "qwen3_5": ("qwen3_5", "qwen3_5_think", _text_of("qwen3_5"), _QWEN3_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_think", _text_of("qwen3_5_moe"), _QWEN3_VISION),
    "gemma3": ("gemma3", "gemma3", _TEXT | _WINDOWS, _SIGLIP | {"image_size": 32}),
    # As the small models: inputs for each layer, and layers that share keys and values.
    "gemma4_small": (
        "gemma4",
        "gemma4",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWS["layer_types"]}
        | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
        _GEMMA4_VISION,
    ),
    # As the large ones: attention both ways, and values made from the keys' projection.
    "gemma4_large": (
        "gemma4",
        "gemma4",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        _GEMMA4_VISION,
    ),
}


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@cache
def vision_model(family):
    """Made once, so tests must not change it."""
    return VisionModel(family)


class VisionModel:
    """A model that is saved in `folder`. `reference` and `processor` are transformers' own."""

    def __init__(self, family):
        self._temporary = TemporaryDirectory(prefix=family)
        folder = Path(self._temporary.name)
        model_type, template, text, vision = FAMILIES[family]
        kind = model_type if model_type in _SPELLINGS else "qwen"
        config = transformers.AutoConfig.for_model(
            model_type, text_config=dict(text), vision_config=dict(vision), **_marks(kind)
        )
        self.folder, self.tokenizer = str(folder), _tokenizer(kind)
        self.reference = tiny.randomized(lambda: _build(config))
        self.processor = _processor(model_type, self.tokenizer, template_of(template))
        for part in (self.reference, self.tokenizer, self.processor.image_processor):
            part.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(template_of(template), encoding="utf-8")
        self.encoder = load_image_encoder(self.folder, self.tokenizer, 1000)

    def render(self, *parts):
        """One turn of a user, of texts and pictures."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        turns, template = [{"role": "user", "content": content}], self.processor.chat_template
        return self.tokenizer.apply_chat_template(
            turns, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    def prompt(self, *parts):
        """The ids and PromptImages that the front end makes of such a turn."""
        images = [self.encoder.process(part) for part in parts if not isinstance(part, str)]
        return self.encoder.expand(self.tokenizer.encode(self.render(*parts)), images)

    def inputs(self, *parts):
        """What transformers' processor makes of it."""
        pictures = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[self.render(*parts)], images=[pictures] if pictures else None, return_tensors="pt")

    @torch.no_grad()
    def logits(self, parts, ids):
        """transformers' logits for ids that begin with that turn's."""
        inputs = dict(self.inputs(*parts), input_ids=torch.tensor([ids]))
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids) - inputs[name].shape[1]))
        vars(self.reference.model).update(rope_deltas=None)  # Qwen keeps those of its last call.
        return self.reference(**inputs, use_cache=False).logits[0]


def _build(config):
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    if config.model_type == "gemma3":  # It is made of zeros, so that all images would be alike.
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    # A special token in the output would be taken for a part of an image, so none is ever the likeliest.
    model.get_output_embeddings().weight[_IDS["boi"] : len(_ROLES)] = 0
    return model


def _marks(kind):
    boi, eoi, image, video, audio = (_IDS[role] for role in ("boi", "eoi", "image", "video", "audio"))
    if kind == "gemma3":
        return {"boi_token_index": boi, "eoi_token_index": eoi, "image_token_index": image, "mm_tokens_per_image": 16}
    common = {"image_token_id": image, "video_token_id": video}
    if kind == "gemma4":
        return common | {"boi_token_id": boi, "eoi_token_id": eoi, "audio_token_id": audio}
    return common | {"vision_start_token_id": boi, "vision_end_token_id": eoi}


def _tokenizer(kind):
    """As in Gemma's, a run of newlines is one token."""
    named = dict(zip(_ROLES, _SPELLINGS[kind].split(), strict=True))
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = bytewise.pre_tokenize_str("".join(map(chr, range(128))))
    vocabulary = {token: index for index, token in enumerate([*named.values(), *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = bytewise, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(named.values()))
    backend.add_tokens(["\n" * count for count in range(2, 2 + tiny.VOCAB - len(vocabulary))])
    extra = {f"{role}_token": named[role] for role in _ROLES[4:]}
    usual = {"pad_token": named["pad"], "eos_token": named["eos"], "bos_token": None if kind == "qwen" else "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **usual)


def _processor(model_type, tokenizer, template):
    """With None for the parts for video and audio, which cannot be made without further packages."""
    parts = {"tokenizer": tokenizer, "chat_template": template}
    if model_type == "gemma3":
        own, images = (
            transformers.Gemma3Processor,
            transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        )
        parts["image_seq_length"] = 16
    elif model_type == "gemma4":
        own = transformers.Gemma4Processor
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        parts |= {"feature_extractor": None, "video_processor": None}
    else:
        own = transformers.Qwen2_5_VLProcessor if model_type.startswith("qwen2") else transformers.Qwen3VLProcessor
        images = transformers.Qwen2VLImageProcessorPil(
            patch_size=4, size={"shortest_edge": 64, "longest_edge": 1 << 24}
        )
    lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(image_processor=images, **parts)
