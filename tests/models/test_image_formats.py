"""The Qwen and Gemma families' prompts and pixels are those of transformers' processors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from structgen.models.images import load_image_encoder
from tests.models.tiny_vision import FAMILIES, noise, vision_model

PAGE, STRIP = noise(24, 40), noise(64, 17, seed=1)
TURNS = [(PAGE, "Read it."), ("Compare\n", PAGE, STRIP, "\n\nwith", PAGE)]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_pixels(family):
    model = vision_model(family)
    for parts in TURNS:
        (ids, images), expected = model.prompt(*parts), model.inputs(*parts)
        assert ids == expected["input_ids"][0].tolist()
        kinds = expected["token_type_ids" if family == "gemma3" else "mm_token_type_ids"][0]
        assert [at for image in images for at in image.positions] == kinds.nonzero().flatten().tolist()
        assert {image.both_ways for image in images} == {family in ("gemma3", "gemma4_large")}
        assert images[0].pixels.keys() == {name for name in expected if name.startswith(("pixel", "image"))}
        for name in images[0].pixels:
            assert np.array_equal(np.concatenate([image.pixels[name] for image in images]), expected[name])


@pytest.mark.parametrize("family", [family for family in FAMILIES if family.startswith("qwen")])
def test_rope_positions(family):
    model = vision_model(family)
    (ids, images), inputs = model.prompt(*TURNS[1]), model.inputs(*TURNS[1])
    positions = np.tile(np.arange(len(ids)), (3, 1))
    for image in images:
        positions[:, image.positions] = positions[0, image.positions[0]] + image.rope_offsets
        positions[:, image.positions[-1] + 1 :] += image.rope_shift
    arguments = (inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw"))
    assert torch.equal(model.reference.model.get_rope_index(*arguments)[0][:, 0], torch.from_numpy(positions))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_small"])
def test_an_image_gets_its_marks_once(family):
    encoder, (begin, end) = vision_model(family).encoder, (4, 5)
    place, images = encoder.placeholder_id, [encoder.process(PAGE)] * 2
    bare, _ = encoder.expand([place, place], images)
    assert bare == encoder.expand([begin, place, end] * 2, images)[0] == [begin, *images[0].run.ids, end] * 2


def test_a_scan_is_scaled_down_to_the_most_tokens():
    model = vision_model("qwen3_vl")
    encoder = load_image_encoder(model.folder, model.tokenizer, 100)
    assert encoder.process(noise(420, 594)).run.rope_offsets.max(axis=1).tolist() == [0, 10, 7]
    assert len(encoder.process(PAGE).run.ids) == 5 * 3


def test_an_image_that_the_processor_refuses():
    with pytest.raises(ValueError, match="cannot take a 900x4 image: absolute aspect ratio"):
        vision_model("qwen3_vl").encoder.process(noise(900, 4))


def test_the_files_of_older_and_newer_checkpoints(tmp_path, caplog):
    model = vision_model("qwen2_5_vl")
    settings = json.loads(Path(model.folder, "preprocessor_config.json").read_text())
    shutil.copy(Path(model.folder, "config.json"), tmp_path)
    assert load_image_encoder(str(tmp_path), model.tokenizer, 100) is None
    assert "serves text only, since it has no preprocessor_config.json" in caplog.text

    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert len(load_image_encoder(str(tmp_path), model.tokenizer, 100).process(PAGE).run.ids) == 15

    (tmp_path / "processor_config.json").unlink()
    older = {"patch_size": 4, "min_pixels": 64, "max_pixels": 256, "image_processor_type": "Qwen2_5_VLImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    encoder = load_image_encoder(str(tmp_path), model.tokenizer, 100)
    assert (len(encoder.process(noise(40, 40)).run.ids), encoder.chat_template) == (4, "{{ messages }}")
