"""From a file's bytes to the picture that a viewer would show, in RGB."""

import contextlib
import io
import threading
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tokenmill.media.urls import ImageError

MAX_IMAGE_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
# Some of Pillow's other formats run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"has over {MAX_IMAGE_PIXELS} pixels"
# A file of a few kilobytes can have 64 million pixels, each of which takes 4 bytes in every copy.
_LARGE_PIXELS = 4_000_000
_STRIP_PIXELS = 1_000_000
_one_large_image = threading.Lock()


@contextlib.contextmanager
def decoded_image(data: bytes) -> Iterator[Image.Image]:
    """Decodes an image file to RGB. An animation gives its first frame.

    After a large image, the next large one waits for the end of the block.
    """
    with contextlib.ExitStack() as in_use:
        yield _decode(data, in_use)


def _decode(data: bytes, in_use: contextlib.ExitStack) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ImageError(_TOO_LARGE)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ImageError(f"has one side over {MAX_ASPECT_RATIO} times as long as the other")
        if image.width * image.height > _LARGE_PIXELS:
            in_use.enter_context(_one_large_image)
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError(f"is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise ImageError(f"is damaged ({error})") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ImageError("has pixels of floats, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks mean little without their profile, but a broken one leaves the plain conversion.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    """It works in strips, since each of its steps makes a copy."""
    result = Image.new("RGB", image.size)
    rows = _STRIP_PIXELS // image.width + 1
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, strip).convert("RGB"), (0, top))
    return result
