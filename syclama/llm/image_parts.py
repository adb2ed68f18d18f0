"""Reads the parts of a message that are images.

A request holds each image's data, and never says where to find it. So no request to the server can reach a file or an
address. Python's API and `syclama chat` read their user's files before they make a request, with `image_files.py`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from sycl_backend import Error
from syclama.llm.request import BadRequest
from syclama.vision.data_url import read_data_url

if TYPE_CHECKING:  # Pillow is slow to import, and most runs see no image.
    from PIL.Image import Image

# Bytes are the content of an image's file.
ImageData: TypeAlias = "bytes | Image"


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def image_of(part: Mapping[str, Any]) -> ImageData:
    """Return the data of a part that `is_image_part`."""
    import PIL.Image

    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"image": str(url)}:
            try:
                return read_data_url(url)
            except Error as error:
                raise BadRequest(str(error), "messages") from None
        case {"image": bytes() | bytearray() | memoryview() as data}:
            return bytes(data)
        case {"image": PIL.Image.Image() as image}:
            return image
    raise BadRequest(
        'an image must be {"type": "image_url", "image_url": {"url": ...}} with a data URL, or in Python '
        '{"type": "image", "image": ...} with a path, bytes or a Pillow image',
        "messages",
    )
