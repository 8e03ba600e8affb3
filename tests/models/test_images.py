import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from structgen.models.image_formats import ProcessorFormat
from structgen.models.images import ImageEncoder, PromptImage, load_image_encoder
from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, assert_close, reference_logits
from tests.models.tiny_vision import noise

IMAGE_ID = tiny.VOCAB - 1


@pytest.mark.parametrize("family", ["idefics3", "llava", "smolvlm"])
def test_logits_after_an_image_match_transformers(family, tmp_path):
    reference = tiny.save_with_vision(family, tmp_path, {}, image_token_id=IMAGE_ID)
    shape, count = ((1, 3, 16, 16), 16) if family == "llava" else ((1, 2, 3, 16, 16), 8)
    pixels = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    ids = [5, 6, *[IMAGE_ID] * count, 7, 8]
    image = PromptImage("digest", list(range(2, 2 + count)), {"pixel_values": pixels})
    model = tiny.load(tmp_path)
    assert model.takes_images and model.is_fused

    def execute(batch):
        rows = torch.tensor(image.positions, device=model.device)
        batch = replace(batch, image_rows=rows, image_embeddings=model.image_embeddings(image)[0])
        return model.logits(model.forward(batch))

    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([ids]), pixel_values=torch.from_numpy(pixels)).logits[0]
    assert_close(Driver(model, [ids]).run([(len(ids),)], execute=execute), [expected])


def test_gemma3_with_a_vision_tower_serves_text(tmp_path):
    reference = tiny.save_with_vision("gemma3", tmp_path, {"model_type": "gemma3_text"}, mm_tokens_per_image=4)
    model = tiny.load(tmp_path)
    assert_close(Driver(model).run(), reference_logits(reference, SEQUENCES))


@pytest.fixture(scope="module")
def processor():
    """SmolVLM's, with smaller tiles."""
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return transformers.AutoProcessor.from_pretrained(tiny.SMOLVLM, **sizes)


@pytest.fixture(scope="module")
def encoder(processor):
    return ImageEncoder(ProcessorFormat(processor), processor.tokenizer, processor.chat_template)


def test_a_prompt_expands_as_in_the_models_processor(encoder, processor):
    text, images = "User:<image>and <image> differ how?", [noise(40, 50), noise(90, 30)]
    ids, placed = encoder.expand(processor.tokenizer.encode(text), list(map(encoder.process, images)))
    expected = processor(text=text, images=images, return_tensors="np")
    assert ids == expected["input_ids"][0].tolist()
    assert placed[0].positions + placed[1].positions == [i for i, t in enumerate(ids) if t == encoder.placeholder_id]
    tiles = np.concatenate([image.pixels["pixel_values"] for image in placed], axis=1)
    assert np.array_equal(tiles, expected["pixel_values"])


def test_placeholders_must_match_the_images(encoder):
    with pytest.raises(ValueError, match="2 <image> placeholders for 1 images"):
        encoder.expand([encoder.placeholder_id] * 2, [encoder.process(noise(8, 8))])


def test_the_digest_follows_what_a_viewer_sees(encoder):
    def digest(image):
        return encoder.process(image).digest

    white, photo = Image.new("RGB", (8, 4), "white"), noise(8, 4)
    sideways = photo.transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[0x0112] = 6
    assert digest(sideways) == digest(photo) != digest(white)
    assert digest(Image.new("RGBA", (8, 4))) == digest(white) != digest(Image.new("RGB", (4, 8), "white"))
    assert digest(Image.new("I;16", (8, 4), 0x8000)) == digest(Image.new("L", (8, 4), 0x80))


def reopened(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    image = Image.open(file)
    image.load()
    return image


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!!", b"Exif\0\0II*\0"])
def test_damaged_exif_data_leaves_the_image_as_it_is(encoder, exif):
    images = [noise(8, 4), reopened(noise(8, 4), "PNG", exif=exif)]
    plain, damaged = map(encoder.process, images)
    assert damaged.digest == plain.digest


def test_a_scan_of_several_pages_is_not_cut_to_its_first(encoder):
    scan = reopened(noise(8, 4), "TIFF", save_all=True, append_images=[noise(4, 8)])
    with pytest.raises(ValueError, match="several pages"):
        encoder.process(scan)
    assert encoder.process(reopened(noise(8, 4), "TIFF")).digest == encoder.process(noise(8, 4)).digest


def test_only_image_models_have_an_encoder(saved):
    assert load_image_encoder(str(saved("llama")[0]), None, 1) is None
    assert load_image_encoder(tiny.SMOLVLM, None, 1).placeholder == "<image>"
