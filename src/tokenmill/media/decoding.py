"""From a file's bytes to the picture that a viewer would show, in RGB."""

import contextlib
import io

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tokenmill.media.urls import ImageError

MAX_IMAGE_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
# Some of Pillow's other formats run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"has over {MAX_IMAGE_PIXELS} pixels"


def decode_image(data: bytes) -> Image.Image:
    """Decodes an image file to RGB. An animation gives its first frame."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ImageError(_TOO_LARGE)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ImageError(f"has one side over {MAX_ASPECT_RATIO} times as long as the other")
        return _in_rgb(ImageOps.exif_transpose(image))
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
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
