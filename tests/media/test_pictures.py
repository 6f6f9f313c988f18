import json

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image

from tests.support.images import file_of, noise
from tests.support.tiny_models import GROUPED
from tokenmill.contracts.pictures import Tile
from tokenmill.media import decoding
from tokenmill.media.decoding import decoded_image
from tokenmill.media.urls import ImageError, read_url
from tokenmill.models.config import Overrides
from tokenmill.models.families import llava
from tokenmill.models.family import plan_model


def cut_of(model_type, settings):
    """The image processor of a model whose tiles are one patch of 28 by 28 pixels."""
    tower = {"model_type": "siglip_vision_model", "hidden_size": 48}
    config = {
        "model_type": model_type,
        "text_config": GROUPED,
        "vision_config": tower | {"image_size": 28, "patch_size": 28},
        "vision_feature_select_strategy": "full",
        "image_token_id": 0,
        "scale_factor": 1,
    }
    return plan_model(config, overrides=Overrides(image_settings=settings)).images.cut


def decode_image(data):
    with decoded_image(data) as image:
        return image


def test_transparency_in_strips_gives_the_pixels_of_the_whole(monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 250)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 50, 4), np.uint8))
    whole = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    assert decode_image(file_of(picture, "PNG")).tobytes() == whole.convert("RGB").tobytes()


def test_large_images_take_turns_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 100)
    small, large = (file_of(noise(0, side, side), "PNG") for side in (10, 40))
    with decoded_image(large):
        assert decoding._one_large_image.locked()
        assert decode_image(small).size == (10, 10)
    with pytest.raises(ImageError, match="damaged"):
        decode_image(large[:200])
    assert not decoding._one_large_image.locked()


def test_exif_rotation():
    upright, exif = noise(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise for viewing.
    assert (
        decode_image(file_of(upright.rotate(90, expand=True), exif=exif)).tobytes()
        == upright.tobytes()
    )


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", {}, (90, 90, 90)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("CMYK", (0, 0, 0, 255), "TIFF", {}, (0, 0, 0)),
    ],
)
def test_colours(mode, colour, format, options, expected):
    image = decode_image(file_of(Image.new(mode, (8, 8), colour), format, **options))
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("size", "message"), [((9000, 9000), "over 64000000 pixels"), ((1, 300), "times as long")]
)
def test_limits(size, message):
    with pytest.raises(ImageError, match=message):
        decode_image(file_of(Image.new("1", size)))


@pytest.mark.parametrize("size", [(50, 37), (37, 50), (28, 28), (5, 90), (301, 99), (1, 1)])
@pytest.mark.parametrize(
    ("layout", "kind", "settings"),
    [
        ("llava", "CLIP", {"size": {"shortest_edge": 28}, "crop_size": 28}),
        ("llava", "Llava", {"size": {"shortest_edge": 28}, "crop_size": 28, "do_pad": True}),
        ("llava", "Siglip", {"size": {"height": 28, "width": 28}}),
        (
            "idefics3",
            "Idefics3",
            {"size": {"longest_edge": 84}, "max_image_size": {"longest_edge": 28}},
        ),
        (
            "idefics3",
            "Idefics3",
            {"size": {"longest_edge": 28}, "max_image_size": {"longest_edge": 28}},
        ),
    ],
)
def test_tiles_equal_those_of_transformers(size, layout, kind, settings):
    processor, picture = (
        getattr(transformers, f"{kind}ImageProcessorPil")(**settings),
        noise(0, *size),
    )
    expected = processor(picture, return_tensors="np").pixel_values.reshape(-1, 3 * 28 * 28)
    pieces = cut_of(layout, json.loads(processor.to_json_string()))(picture, False)
    tiles = np.concatenate(
        [piece.encoder_input.features() for piece in pieces if isinstance(piece, Tile)]
    )
    np.testing.assert_allclose(tiles, expected, atol=1e-5)


def test_padding_a_strip_stays_within_the_limit_of_pixels(monkeypatch):
    settings = {"image_mean": [0] * 3, "image_std": [1] * 3, "size": 28, "do_pad": True}
    cut, strip = cut_of("llava", settings), Image.new("RGB", (560, 80), "red")
    (expected,) = cut(strip, False)
    sizes, new = [], Image.new
    monkeypatch.setattr(Image, "new", lambda *given: sizes.append(given[1]) or new(*given))
    monkeypatch.setattr(llava, "_LONGEST_PADDED_SIDE", 280)
    (tile,) = cut(strip, False)
    assert sizes == [(280, 280)]
    np.testing.assert_allclose(
        tile.encoder_input.features(), expected.encoder_input.features(), atol=0.02
    )


@pytest.mark.parametrize("port", [0, 2**16, 10**30])
def test_an_impossible_port_is_refused_before_connecting(monkeypatch, port):
    monkeypatch.delattr("httpx.stream")
    with pytest.raises(ImageError, match="port outside"):
        read_url(f"http://127.0.0.1:{port}/a.png", ["127.0.0.1"])
