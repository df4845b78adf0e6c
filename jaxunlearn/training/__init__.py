"""The one training loop. `Recipe` and `train` are exported from `jaxunlearn` itself."""

from jaxunlearn.training.augment import CropAndFlip

__all__ = ["CropAndFlip"]
