"""Decodes an image file into what a viewer would show: upright, opaque, 8-bit sRGB.

Pillow is imported at first use, since most commands never see an image.
"""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from sycl_backend import Error, format_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "bytes | bytearray | memoryview | str | os.PathLike[str] | Image"

MAX_PIXELS = 100_000_000
# This is JPEG's own limit. Pillow needs memory for each row, so a thin image could otherwise take gigabytes.
MAX_SIDE = 65_535
_MAX_PIPE_BYTES = 256 << 20
# Pillow knows many more formats, and would start Ghostscript for EPS. It loads the first five without a search.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
# Files of these kinds are recognized by their first bytes, only so that an error can name them.
_READABLE_KINDS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
}
_OTHER_KINDS = {
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?<svg",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "Photoshop": rb"8BPS",
}
_EXIF_ORIENTATION = 0x0112
# This maps EXIF's orientations to the members of Pillow's `Transpose` that undo them.
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class _QuietPillow:
    """Hides Pillow's warnings, of odd metadata and of sizes within our limit, while any thread decodes.

    Python's filters belong to the whole process, so the first thread sets them and the last one puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_threads = 0
        self._filters = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_threads:
                self._filters.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._n_threads += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._n_threads -= 1
            if not self._n_threads:
                self._filters.close()


_quiet_pillow = _QuietPillow()


def decode(source: ImageSource) -> "Image":
    """Return a new RGB image with no metadata, from a file's bytes, its path, or a Pillow image.

    Of an animation, or of a phone's JPEG with several pictures, this is the first picture.
    """
    import PIL.Image

    with _quiet_pillow:
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode_file(io.BytesIO(source), "the image")
        if isinstance(source, str | os.PathLike):
            return _decode_path(os.fsdecode(source))
        if not isinstance(source, PIL.Image.Image):
            raise Error(f"an image must be a path, a file's bytes or a Pillow image, not {type(source).__name__}")
        _check_size(source, "the image")
        try:
            source.load()
            return _as_shown(source, _orientation(source))
        except Exception as error:
            raise _failure("the image", error) from None


def count_pixels(data: bytes, name: str) -> int:
    """Return the number of pixels that a file's header declares. Errors call the file by `name`."""
    with _quiet_pillow, _opened(io.BytesIO(data), name) as image:
        return image.width * image.height


def _decode_path(path: str) -> "Image":
    name = path if path.isprintable() and 0 < len(path) <= 300 else repr(path[:60])
    try:
        with open(path, "rb") as file:
            if file.seekable():
                return _decode_file(file, name)
            data = file.read(_MAX_PIPE_BYTES + 1)
    except OSError as error:
        raise Error(f"{name}: {error.strerror}") from None
    except ValueError:
        raise Error(f"{name} is not the name of a file") from None
    if len(data) > _MAX_PIPE_BYTES:
        raise Error(f"{name} is longer than the limit of {format_bytes(_MAX_PIPE_BYTES)} for a pipe")
    return _decode_file(io.BytesIO(data), name)


def _decode_file(file: IO[bytes], name: str) -> "Image":
    # Loading a PNG file ignores the checksums of its pixels. Verifying reads them, and leaves the image unusable.
    with _opened(file, name) as image:
        image.verify()
    with _opened(file, name) as image:
        image.load()
        return _as_shown(image, _orientation(image))


@contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator["Image"]:
    """Read an image's header. What goes wrong, then or inside the block, becomes an `Error`."""
    import PIL.Image

    file.seek(0)
    first_bytes = file.read(1024)
    try:
        image = PIL.Image.open(file, formats=_FORMATS)
        _check_size(image, name)
        yield image
    except Error:
        raise
    except PIL.UnidentifiedImageError:
        raise _unidentified(name, first_bytes) from None
    except PIL.Image.DecompressionBombError:
        raise Error(f"{name} has more than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from None
    except Exception as error:  # Pillow's readers raise exceptions of many types for a damaged file.
        raise _failure(name, error) from None


def _check_size(image: "Image", name: str) -> None:
    """Refuse an image from its header, before any pixel is decoded."""
    size = f"{name} has {image.width} x {image.height} pixels"
    if image.width * image.height > MAX_PIXELS:
        raise Error(f"{size}, which is more than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down")
    if max(image.size) > MAX_SIDE:
        raise Error(f"{size}, and a side may have at most {MAX_SIDE}; scale it down")
    if not min(image.size):
        raise Error(f"{size}, so it is empty")


def _failure(name: str, error: Exception) -> Error:
    if isinstance(error, MemoryError):
        return Error(f"there is not enough memory to decode {name}; scale it down")
    reason = " ".join(str(error).split())[:100] or type(error).__name__
    return Error(f"{name} is damaged or cut short, and cannot be decoded ({reason})")


def _unidentified(name: str, first_bytes: bytes) -> Error:
    if not first_bytes:
        return Error(f"{name} is empty")
    for kind, pattern in (_READABLE_KINDS | _OTHER_KINDS).items():
        if not re.match(pattern, first_bytes, re.DOTALL):
            continue
        if kind in _READABLE_KINDS:
            return Error(f"{name} is damaged or cut short, and cannot be decoded (its {kind} header is unreadable)")
        return Error(f"{name} is in {kind} format, which is not supported; convert it to PNG or JPEG")
    return Error(f"{name} is not a PNG, JPEG, WebP, GIF, AVIF, TIFF, BMP or PNM file")


def _orientation(image: "Image") -> int:
    """Return the EXIF orientation. Like a viewer, we show the pixels as they lie if the metadata is damaged."""
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:
        return 1


def _as_shown(original: "Image", orientation: int) -> "Image":
    """Return the pixels that a viewer would show. The `original` is loaded, and stays as it is."""
    import PIL.Image

    image = original
    if image.mode.startswith(("I", "F")):
        image = _grey_in_8_bits(image)
    is_grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = _on_white(image)
    if profile := original.info.get("icc_profile"):
        mode = "L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB"
        image = _in_srgb(_in_mode(image, mode), profile)
    image = _in_mode(image, "RGB")
    if orientation in _TRANSPOSES:
        image = image.transpose(PIL.Image.Transpose[_TRANSPOSES[orientation]])
    if image is original:
        image = image.copy()
    # With its metadata, the result would be turned or recoloured again if it were decoded once more.
    image.info = {}
    return image


def _in_mode(image: "Image", mode: str) -> "Image":
    """Pillow's `convert` copies an image that already has the mode."""
    return image if image.mode == mode else image.convert(mode)


def _grey_in_8_bits(image: "Image") -> "Image":
    """Scale down grey pixels of 16 or 32 bits, which Pillow's `convert` would clip to white."""
    import PIL.Image

    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        levels = values >> 8
    else:
        # These modes do not say which value is white, so we take the first usual one that is large enough.
        values = np.nan_to_num(values, posinf=0, neginf=0)
        brightest = float(values.max())
        usual_whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((white for white in usual_whites if brightest <= white), brightest)
        levels = np.multiply(values, 255 / white, dtype=np.float32).round().clip(0, 255)
    grey = levels.astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _on_white(image: "Image") -> "Image":
    import PIL.Image

    if image.mode == "La":  # Pillow converts this premultiplied mode to no other than LA.
        image = image.convert("LA")
    image = _in_mode(image, "RGBA")
    opaque = PIL.Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image)
    return opaque


def _in_srgb(image: "Image", profile: bytes) -> "Image":
    """Apply an ICC profile to an L, RGB or CMYK image. Like a viewer, we ignore one that is damaged or does not fit."""
    import PIL.Image
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), image.mode, "RGB")
    except (ImageCms.PyCMSError, TypeError):
        return image
    # Most profiles are some vendor's sRGB. Applying one takes time, and only adds rounding errors.
    n_bands = len(image.getbands())
    colours = np.indices([6] * n_bands, np.uint8).reshape(n_bands, -1).T * 51
    probe = PIL.Image.frombytes(image.mode, (len(colours), 1), colours.tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return image if np.abs(change).max() <= 2 else transform.apply(image)
