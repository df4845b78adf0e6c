"""From an image as a user has it to upright RGB pixels."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxunlearn.core.errors import InputError

# Listed, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def decoded(row: Any, *, on_white: bool) -> Image.Image:
    """An encoded file or a uint8 array, in RGB. An error's message goes on from the name of the row.

    Args:
        on_white: Whether transparent pixels are laid on white. Otherwise the alpha channel is dropped.
    """
    if isinstance(row, bytes):
        image = _opened(row)
    elif isinstance(row, np.ndarray):
        image = _wrapped(row)
    else:
        raise InputError(
            f"is a {type(row).__name__}, but this encoder takes images. Pass each as a pathlib.Path, the bytes of a "
            "file, a PIL image or a uint8 array."
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if on_white:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def too_large(width: int, height: int) -> str | None:
    """Why an image of this size is refused, if it is."""
    most = Image.MAX_IMAGE_PIXELS
    return f"{width:,} × {height:,} pixels, over the limit of {most:,}" if most and width * height > most else None


def _opened(content: bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=formats)
        if size := too_large(*image.size):  # only the header has been read so far
            raise Image.DecompressionBombError(size)
        if image.format == "PNG":
            image.verify()  # decoding alone skips the checksums
            image = Image.open(io.BytesIO(content), formats=formats)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(
            f"is so large that it may be a decompression bomb ({str(error).rstrip('.')}). Shrink it, or raise "
            "PIL.Image.MAX_IMAGE_PIXELS if you trust it."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"is damaged, or its {len(content):,} bytes are none of {', '.join(formats)}. Convert, replace or drop it."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's readers fails in its own way
        raise InputError(f"is a damaged image ({str(error).rstrip('.')}). Replace or drop it.") from error
    return _in_eight_bits(image)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which would turn nearly all of such an image white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        # A TIFF of 12 bits has this mode too.
        values, bits = np.asarray(image), getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        grey = np.rint(values * np.float32(255 / (2**bits - 1))).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey = np.dstack([grey, np.uint8(255) * (values != clear)])
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):
        raise InputError(
            "has signed, 32-bit or floating-point pixels, so which value is white is not known. Scale it to uint8."
        )
    return image


def _wrapped(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        raise InputError(
            f"is an array of {pixels.dtype}, so which value is white is not known. Pass uint8 from 0 to 255, not "
            "normalised: for values from 0 to 1, (255 * x).round().astype('uint8')."
        )
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        first = pixels.ndim == 3 and pixels.shape[0] <= 4 and pixels.size
        remedy = "Put the channels last, with np.moveaxis(x, -3, -1)." if first else "Reshape it."
        raise InputError(
            f"has shape {pixels.shape}, but an image is (height, width) or (height, width, 1 to 4 channels). {remedy}"
        )
    if pixels.shape[1:] in ((3,), (4,)):
        raise InputError(
            f"has shape {pixels.shape}, like one line of a colour image. Put a single image in a list, or give grey "
            "images a last axis of length 1."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
