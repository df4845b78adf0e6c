"""Decoding and resizing."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

import jaxunlearn as ju
from jaxunlearn.pretrained.images.decoding import decoded
from jaxunlearn.pretrained.images.preprocessing import from_timm
from jaxunlearn.pretrained.images.resampling import resized
from tests.pretrained.images.samples import encoded, pixels

SIDES = st.tuples(st.integers(1, 300), st.integers(1, 300))
COLOUR, GREY = pixels(6, 9, 3), pixels(6, 9)


def rgb(row, on_white=False):
    return np.asarray(decoded(row, on_white=on_white))


@given(old=SIDES, new=SIDES, cubic=st.booleans())
def test_resizing_has_the_bits_of_pytorch(peer, old, new, cubic):
    torch, image = peer("torch"), pixels(*old, 3)
    x, mode = torch.tensor(image).permute(2, 0, 1)[None], "bicubic" if cubic else "bilinear"
    expected = torch.nn.functional.interpolate(x, new, mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()
    kept = range(new[0] // 3, new[0]), range(new[1] // 4, new[1] - new[1] // 5)
    np.testing.assert_array_equal(resized(image, new, kept, cubic), expected[np.ix_(*kept)])


def test_every_mode_becomes_rgb():
    deep, thrice = Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)
    files = [encoded(Image.fromarray(GREY)), *(encoded(deep, kind) for kind in ("PNG", "TIFF", "PPM"))]
    for row in (GREY, GREY[..., None], *files):
        np.testing.assert_array_equal(rgb(row), thrice)
    indexed, palette = Image.fromarray(GREY), pixels(256, 3)
    indexed.putpalette(palette.tobytes())
    np.testing.assert_array_equal(rgb(encoded(indexed)), palette[GREY])
    inks = Image.frombytes("CMYK", (9, 6), np.dstack([255 - COLOUR, 0 * GREY]).tobytes())
    np.testing.assert_array_equal(rgb(encoded(inks, "TIFF")), COLOUR)


def test_transparency_is_dropped_or_laid_on_white():
    layered, share = np.dstack([COLOUR, GREY]), GREY[..., None] / 255
    for row in (layered, encoded(Image.fromarray(layered))):
        np.testing.assert_array_equal(rgb(row), COLOUR)
        np.testing.assert_allclose(rgb(row, on_white=True), share * COLOUR + (1 - share) * 255, atol=0.51)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_a_photograph_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    content = encoded(Image.fromarray(COLOUR), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(rgb(content), np.rot90(COLOUR, -1))
    np.testing.assert_array_equal(rgb(ju.Dataset([Image.open(io.BytesIO(content))]).read()[0]), np.rot90(COLOUR, -1))


@given(kind=st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM"]), share=st.floats(0, 0.95))
def test_a_truncated_file_is_refused(kind, share):
    content = encoded(Image.fromarray(pixels(40, 40, 3)), kind)
    with pytest.raises(ju.InputError, match="damaged"):
        rgb(content[: int(share * len(content))])


def test_a_changed_byte_in_a_png_is_refused():
    content = bytearray(encoded(Image.fromarray(COLOUR)))
    content[-14] ^= 1  # in the checksum of the pixels
    with pytest.raises(ju.InputError, match="damaged"):
        rgb(bytes(content))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_bomb_is_refused_by_its_header(side):
    content = encoded(Image.fromarray(GREY))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(ju.InputError, match="decompression bomb"):
        rgb(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_a_sliver_is_refused_before_it_is_enlarged():
    with pytest.raises(ju.InputError, match="so narrow"):
        from_timm({})(pixels(1, 50_000, 3))


def test_pixels_with_no_known_white_are_refused():
    with pytest.raises(ju.InputError, match="which value is white"):
        rgb(encoded(Image.fromarray(GREY.astype(np.float32)), "TIFF"))
