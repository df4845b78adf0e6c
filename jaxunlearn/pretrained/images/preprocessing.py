"""A checkpoint's own preprocessing, read from `preprocessor_config.json` or from timm's `pretrained_cfg`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count, require_number
from jaxunlearn.pretrained.images.decoding import decoded, too_large
from jaxunlearn.pretrained.images.resampling import resized

_MOST_SIDE = 2**13
# In the order of Pillow's numbers for them.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_BIT = {
    "size": 224,
    "default_to_square": False,
    "resample": 3,
    "do_center_crop": True,
    "crop_size": 224,
    "do_convert_rgb": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# What each of transformers' processors assumes for the settings that its file leaves out.
_PROCESSORS: dict[str, dict[str, Any]] = {"ViT": _VIT, "Bit": _BIT}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Calling it gives uint8 pixels of one size, on the host. A network then applies `normalised` to them.

    Attributes:
        resize: The new height and width, or the new length of the shorter side.
        crop: The height and width that are kept, from the centre.
        library: Whose arithmetic to follow. transformers resizes with torchvision, and timm with Pillow.
        on_white: Whether transparent pixels are laid on white. Otherwise the alpha channel is dropped.
        mean, std: Of each channel, in grey levels.
    """

    resize: tuple[int, ...]
    crop: tuple[int, ...]
    filter: str
    library: str
    on_white: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        for side in (*self.resize, *self.crop):
            require_count("An image's side in the preprocessing", side, most=_MOST_SIDE)
        for std in self.std:
            require_number("A channel's standard deviation in the preprocessing", std)
        if any(kept > side for kept, side in zip(self.crop, self.resize * 2, strict=False)):
            raise UnsupportedError(
                f"The preprocessing resizes to {self.resize} and crops to {self.crop}, but padding an image is not "
                "implemented. Use a checkpoint whose crop lies inside the resized image."
            )

    def __call__(self, row: Any) -> np.ndarray:
        """[height, width, 3] from one raw image. An error's message goes on from the name of the row."""
        image = decoded(row, on_white=self.on_white)
        sides = image.height, image.width
        height, width = self.resize if self.resize[1:] else (int(self.resize[0] * side / min(sides)) for side in sides)
        if size := too_large(width, height):
            raise InputError(f"is so narrow that resizing would give it {size}. Crop it, or drop it.")
        rounded = round if self.library == "timm" else int
        top, left = (rounded((side - kept) / 2) for side, kept in zip((height, width), self.crop, strict=True))
        rows, columns = range(top, top + self.crop[0]), range(left, left + self.crop[1])
        if self.library == "timm":
            image = image.resize((width, height), _FILTERS.index(self.filter))
            return np.asarray(image.crop((left, top, columns.stop, rows.stop)))
        return resized(np.asarray(image), (height, width), (rows, columns), self.filter == "bicubic")

    def normalised(self, pixels: jax.Array) -> jax.Array:
        if pixels.dtype != jnp.uint8 or pixels.shape[1:] != (*self.crop, 3):
            raise InputError(
                f"This network takes preprocessed images, uint8 of shape {(*self.crop, 3)}, but a row is "
                f"{pixels.dtype} of shape {pixels.shape[1:]}. Pass the images as they are, in a ju.Dataset."
            )
        mean, std = (np.array(values, np.float32).reshape(1, 1, 1, 3) for values in (self.mean, self.std))
        return (pixels.astype(jnp.float32) - mean) / std


def from_transformers(settings: Mapping[str, Any], default: str) -> Preprocessing:
    """`default` is the processor of a file that names none."""
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or default
    kind = str(name).partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    _require("The image processor", name, kind in _PROCESSORS, "ViTImageProcessor or BitImageProcessor")
    given = {"do_resize": True, "do_rescale": True, "do_normalize": True, **_PROCESSORS[kind], **settings}
    for flag, value in given.items():
        if flag.startswith("do_") and not isinstance(value, bool | None):
            raise InputError(f"{flag} in preprocessor_config.json must be true or false, not {value!r}.")
    _require("do_resize", given["do_resize"], given["do_resize"], "images resized")
    _require("do_pad", given.get("do_pad"), not given.get("do_pad"), "no padding")
    _require("resample", given["resample"], given["resample"] in (2, 3), "2 (bilinear) or 3 (bicubic)")
    resize = _sides("size", given["size"], given.get("default_to_square", True))
    crop = _sides("crop_size", given.get("crop_size"), True) if given.get("do_center_crop") else resize
    _require("The size", given["size"], len(crop) == 2, "a height and a width, or a centre crop")
    factor = given.get("rescale_factor", 1 / 255) if given["do_rescale"] else 1
    require_number("rescale_factor", factor)
    mean, std = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
    levels = _levels("image_mean", mean, factor), _levels("image_std", std, factor)
    on_white = bool(given.get("do_convert_rgb"))
    return Preprocessing(resize, crop, _FILTERS[int(given["resample"])], "transformers", on_white, *levels)


def from_timm(settings: Mapping[str, Any]) -> Preprocessing:
    """As `timm.data.create_transform(**timm.data.resolve_model_data_config(model))`, so at the size of training."""
    size, mode = settings.get("input_size") or [3, 224, 224], settings.get("crop_mode") or "center"
    method, share = settings.get("interpolation") or "bicubic", settings.get("crop_pct") or 0.875
    _require("input_size", size, isinstance(size, list) and len(size) == 3 and size[0] == 3, "three channels")
    _require("interpolation", method, method in _FILTERS, listed(_FILTERS, 6))
    _require("crop_mode", mode, mode in ("center", "squash"), "'center' or 'squash'")
    _require("input_size", size, mode == "squash" or size[1] == size[2], "square images")
    require_number("crop_pct", share)
    for side in size:
        require_count("Each of input_size", side, most=_MOST_SIDE)
    resize = tuple(math.floor(side / share) for side in size[1 : 3 if mode == "squash" else 2])
    mean = _levels("mean", settings.get("mean") or (0.485, 0.456, 0.406), 1 / 255)
    std = _levels("std", settings.get("std") or (0.229, 0.224, 0.225), 1 / 255)
    return Preprocessing(resize, tuple(size[1:]), method, "timm", False, mean, std)


def _sides(name: str, size: Any, square: bool) -> tuple[int, ...]:
    if isinstance(size, int):
        return (size, size) if square else (size,)
    if isinstance(size, list) and len(size) == 2:
        return tuple(size)
    keys = sorted(key for key, side in size.items() if side is not None) if isinstance(size, dict) else []
    _require(name, size, keys in (["height", "width"], ["shortest_edge"]), "a height and a width, or a shortest_edge")
    return tuple(size[key] for key in keys)


def _levels(name: str, values: Any, factor: float) -> tuple[float, ...]:
    """A number for each channel, on the scale of the pixels before they are multiplied by `factor`."""
    each = list(values) if isinstance(values, list | tuple) else [values]
    if len(each) not in (1, 3) or not all(isinstance(value, int | float) and math.isfinite(value) for value in each):
        raise InputError(f"{name} must be one finite number or three, not {values!r}.")
    return tuple(value / factor for value in each * (3 // len(each)))


def _require(name: str, value: Any, implemented: Any, remedy: str) -> None:
    if not implemented:
        raise UnsupportedError(f"{name} is {value!r}, which is not implemented. Use a checkpoint with {remedy}.")
