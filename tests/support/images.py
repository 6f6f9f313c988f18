"""Pictures for tests, and chat messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(seed, width=50, height=37):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def about(*parts, **details):
    """A conversation of texts, and of pictures or their URLs."""

    def part(value):
        if isinstance(value, str) and ":" not in value:
            return {"type": "text", "text": value}
        url = value if isinstance(value, str) else data_url(value)
        return {"type": "image_url", "image_url": {"url": url, **details}}

    return [{"role": "user", "content": list(map(part, parts))}]
