"""Pillow images. Their pixels are stored, since a file format would lose some modes and change others."""

import zlib
from collections.abc import Callable
from typing import Any

from PIL import Image

from replaybox._values.forms import MAX_SIZE, Fields, Refusal, Writer

_WIDEST_PIXEL = 4


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    return _write if issubclass(cls, Image.Image) else None


def _write(image: Any, out: Writer) -> Fields:
    if getattr(image, "is_animated", False):
        raise Refusal("an image with several frames", "Return the file's bytes, or a list of copies of its frames.")
    if image.width * image.height > MAX_SIZE:
        raise Refusal(f"an image of {image.width} by {image.height} pixels", "Return the file's bytes or its path.")
    data = {
        "$class": "PIL:Image",
        **out.fields({"mode": image.mode, "size": list(image.size), "format": image.format}),
        "$pixels": out.value(zlib.compress(image.tobytes())),
    }
    if image.palette:
        data["$palette"] = [out.value(bytes(image.getpalette(None))), image.palette.mode]
    return data | ({"$info": out.loosely(image.info)} if image.info else {})


def build(_: str, fields: Fields, tags: Fields) -> Any:
    width, height = fields["size"]
    if width * height > MAX_SIZE:
        raise ValueError("the image is too large")
    pixels = zlib.decompressobj().decompress(tags["$pixels"], max(1, width * height * _WIDEST_PIXEL))
    image = Image.frombytes(fields["mode"], (width, height), pixels)
    if "$palette" in tags:
        image.putpalette(*tags["$palette"])
    image.format, image.info = fields["format"], tags.get("$info", {})
    return image
