"""Images as people have them give the pixels of a clean file, and bad ones give one line."""

import base64
import io
import os
import struct
import subprocess
import sys
import threading
import warnings
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from syclama import Error
from syclama.vision.data_url import read_data_url
from syclama.vision.decode import decode

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
CLEAN = Image.fromarray(PIXELS)
GREY = np.repeat(PIXELS[..., :1], 3, axis=2)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        image = decode(source)
    assert (image.mode, image.info, caught) == ("RGB", {}, [])
    return np.asarray(image)


def refusal(source):
    with warnings.catch_warnings(record=True) as caught, pytest.raises(Error) as error:
        warnings.simplefilter("always")
        decode(source)
    assert not caught and "\n" not in str(error.value)
    return str(error.value)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png_header(width, height):
    """Return a PNG file of that size that has no pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "TIFF", "PPM"])
def test_lossless_formats(format):
    assert np.array_equal(pixels(saved(CLEAN, format, lossless=True)), PIXELS)


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("AVIF", "RGB"), ("WEBP", "RGB")])
def test_lossy_formats(format, mode):
    flat = Image.new("RGB", (32, 16), (200, 90, 30))
    assert np.abs(pixels(saved(flat.convert(mode), format, quality=95)) - np.asarray(flat, int)).max() <= 3


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "ein Bild.jpg"
    path.write_bytes(saved(CLEAN))
    for source in (path, str(path), bytearray(path.read_bytes()), Image.open(path), CLEAN):
        assert np.array_equal(pixels(source), PIXELS)
    assert decode(CLEAN) is not CLEAN


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[saved(CLEAN)], daemon=True).start()
    assert np.array_equal(pixels(tmp_path / "pipe"), PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(orientation):
    # EXIF says on which sides of the scene the stored first row and first column lie.
    across = PIXELS.transpose(1, 0, 2)
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    turned = Image.fromarray(stored[orientation - 1])
    for format in ("PNG", "WEBP", "TIFF"):
        data = saved(turned, format, exif=exif(orientation), lossless=True)
        assert np.array_equal(pixels(data), PIXELS), format
        assert np.array_equal(pixels(decode(Image.open(io.BytesIO(data)))), PIXELS), format
    for format in ("JPEG", "AVIF"):
        data = saved(turned, format, exif=exif(orientation))
        assert np.array_equal(pixels(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))), format


def test_damaged_metadata_is_ignored():
    plain = pixels(saved(CLEAN, "JPEG"))
    for options in ({"exif": b"Exif\0\0II*\0\x08\0\0\0\xff\xff"}, {"exif": exif(77)}, {"icc_profile": b"nonsense"}):
        assert np.array_equal(pixels(saved(CLEAN, "JPEG", **options)), plain)


def test_every_level_of_transparency_lies_on_white():
    grey, alpha = np.indices((256, 256), np.uint8)
    image = Image.fromarray(np.dstack([grey, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    for data in (saved(image), saved(image.convert("RGBA")), saved(image.convert("RGBA"), "WEBP", lossless=True)):
        assert np.array_equal(pixels(data), expected)
    assert np.abs(pixels(image.convert("La")) - np.asarray(expected, int)).max() <= 1


def test_palettes_and_transparent_colours():
    indices = PIXELS[..., 0] % 40
    image = Image.fromarray(indices)
    image.putpalette(PIXELS[0].tobytes())
    colours = PIXELS[0][indices]
    with_holes = np.where(indices[..., None] == 7, 255, colours)
    for format in ("PNG", "GIF"):
        assert np.array_equal(pixels(saved(image, format)), colours)
        assert np.array_equal(pixels(saved(image, format, transparency=7)), with_holes)
    assert np.array_equal(pixels(saved(image.convert("RGB"), transparency=tuple(PIXELS[0, 7].tolist()))), with_holes)


def test_grey_of_any_depth():
    levels = PIXELS[..., 0]
    deep = Image.fromarray(levels.astype(np.uint16) * 257)
    sources = [saved(Image.fromarray(levels)), saved(deep), saved(deep, "TIFF"), saved(deep, "PPM")]
    sources += [saved(Image.fromarray(levels / np.float32(255)), "TIFF"), Image.fromarray(levels.astype(np.int32))]
    sources += [saved(Image.fromarray(np.asarray(deep).astype(">u2")), "TIFF")]
    for source in sources:
        assert np.array_equal(pixels(source), GREY)
    hole = int(levels[0, 0])
    assert np.array_equal(pixels(saved(deep, transparency=hole * 257)), np.where(hole == GREY, 255, GREY))
    assert np.array_equal(pixels(saved(Image.fromarray(levels > 127))), (GREY > 127) * 255)


def test_colour_profiles():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(pixels(saved(CLEAN, icc_profile=srgb)), PIXELS)
    # In this profile the first channel is blue, and the last is red.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    stored = Image.fromarray(PIXELS[..., ::-1])
    for image in (stored, stored.convert("RGBA")):
        assert np.abs(pixels(saved(image, icc_profile=swapped)) - PIXELS.astype(int)).max() <= 1
    # A profile for colours does not fit a grey image.
    assert np.array_equal(pixels(saved(Image.fromarray(PIXELS[..., 0]), icc_profile=swapped)), GREY)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_of_several_pictures(format):
    first, second = (Image.new("RGB", (16, 8), colour) for colour in ("red", "blue"))
    data = saved(first, format, save_all=True, append_images=[second], lossless=True)
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert np.abs(pixels(data) - np.asarray(first, int)).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "TIFF", "AVIF"])
def test_truncated_files(format):
    data = saved(CLEAN, format)
    for length in (14, len(data) // 2, len(data) - 40):
        assert "is damaged or cut short" in refusal(data[:length])


def test_a_changed_byte_in_a_png():
    data = bytearray(saved(CLEAN))
    data[-30] ^= 1
    assert "is damaged" in refusal(data)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "is empty"),
        (b"hello", "is not a PNG, JPEG"),
        (saved(CLEAN, "PCX"), "is not a PNG, JPEG"),
        (saved(CLEAN, "EPS"), "PostScript format"),
        (b"%PDF-1.7\n", "PDF format"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC format"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG format"),
        (png_header(10_001, 10_000), "10001 x 10000 pixels, which is more than the limit of 100 megapixels"),
        (png_header(60_000, 60_000), "limit of 100 megapixels"),
        (png_header(1, 70_000), "a side may have at most"),
        (Image.new("RGB", (0, 4)), "is empty"),
        (PIXELS, "not ndarray"),
        ("no such file.png", "no such file.png: No such file"),
        ("a\0b", "is not the name of a file"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_refusals(source, words):
    assert words in refusal(source)


def test_the_largest_size_is_decoded_without_a_warning(monkeypatch):
    def load(self):
        raise OSError("it got as far as the pixels")

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    assert "as far as the pixels" in refusal(png_header(10_000, 10_000))


def test_data_urls_as_clients_send_them():
    data = np.random.default_rng(0).bytes(400_000)
    text = base64.b64encode(data).decode()
    assert text.endswith("==")
    forms = [text, text.rstrip("="), quote(text, safe=""), base64.urlsafe_b64encode(data).decode()]
    forms += [base64.encodebytes(data).decode().replace("\n", "\r\n")]
    for form in forms:
        assert read_data_url("data:image/png;base64," + form) == data
    for start in (" DATA:Image/JPG;Base64,", "data:;base64,", "data:application/octet-stream;name=a.png; base64, "):
        assert read_data_url(start + text) == data
    for url in ("photo.png", "data:image/png,abcd", "data:;base64,ab*d", "data:;base64,abcde", "data:;base64,abcé"):
        with pytest.raises(Error, match="base64"):
            read_data_url(url)


def test_pillow_is_imported_only_for_an_image():
    code = "import sys, syclama.vision.decode, syclama.cli, syclama.server.app; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
