"""The two kinds of image checkpoint: transformers' ViT and DINOv2, and timm's ResNets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.hub.folder import decoded
from jaxunlearn.hub.weights import require_layers
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.images import vit
from jaxunlearn.pretrained.images.preprocessing import Preprocessing
from jaxunlearn.pretrained.images.resnet import ResNet, ResNetConfig

PROCESSOR = "preprocessor_config.json"
_ACCELERATOR_BATCH = 32


class ImageBackbone(Backbone):
    """
    Attributes:
        root: What the names in `weight_map` begin with, in a checkpoint that has a head.
    """

    CHUNK = 32
    root: str
    preprocessing: Preprocessing

    def __init__(self, files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None) -> None:
        super().__init__(files, pooling, max_tokens)
        if max_tokens is not None:
            raise InputError(f"max_tokens is {max_tokens}, but this encoder takes images, not texts. Leave it out.")

    def prepared(self, row: Any) -> np.ndarray:
        return self.preprocessing(row)

    def batch_size(self, shape: tuple[int, ...], platform: str) -> int:
        # A CPU rounds the rows at the edge of a product's tile differently. One image fills its products anyway.
        return 1 if platform == "cpu" else _ACCELERATOR_BATCH


class VitBackbone(ImageBackbone):
    FILES = (PROCESSOR,)
    KNOWN = tuple(vit.DEFAULTS)

    def __init__(self, files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None) -> None:
        super().__init__(files, pooling, max_tokens)
        if PROCESSOR not in files:
            raise StorageError(
                f"The model has no {PROCESSOR}, so how to prepare its images is not known. Add it to the folder, as "
                "AutoImageProcessor.from_pretrained(name).save_pretrained(folder) in transformers does."
            )
        self.shape, self.pooling = vit.VitConfig.read(self.config, decoded(PROCESSOR, files[PROCESSOR])), pooling
        self.root, self.weight_map = f"{self.shape.family}.", self.shape.weight_map
        self.width, self.preprocessing = self.shape.width, self.shape.preprocessing

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.KNOWN

    @classmethod
    def needed(cls, files: Mapping[str, bytes]) -> Sequence[str]:
        return super().needed(files) if PROCESSOR in files else [PROCESSOR]

    def network(self) -> vit.Vit:
        return vit.Vit(self.shape, self.pooling or "cls")

    def own(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        require_layers(self.shape.layers, arrays)
        found: dict[str, Any] = {}
        for name, array in arrays.items():
            # Anything else is a head's. A ViT has a mask token only if it was saved with the head for pretraining.
            bare = name.removeprefix(self.root)
            if bare.startswith(("embeddings.", "encoder.", "layernorm.")) and (
                self.shape.mask_token or bare != "embeddings.mask_token"
            ):
                found[name if bare in found else bare] = array  # a second copy is then an unexpected weight
        return found


class ResNetBackbone(ImageBackbone):
    FILES = ()
    KNOWN = ("timm's ResNets",)
    root = ""

    def __init__(self, files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None) -> None:
        super().__init__(files, pooling, max_tokens)
        if pooling == "cls":
            raise InputError("pooling is 'cls', but a ResNet has no class token. Leave it out, for the mean.")
        self.shape = ResNetConfig.read(self.config)
        self.weight_map, self.preprocessing = self.shape.weight_map, self.shape.preprocessing
        self.width = self.shape.outputs[-1]

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        return "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"

    def network(self) -> ResNet:
        return ResNet(self.shape)

    def own(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        require_layers(sum(self.shape.layers), arrays)
        return {
            name: array
            for name, array in arrays.items()
            if not (name.startswith("fc.") or name.endswith(".num_batches_tracked"))
        }
