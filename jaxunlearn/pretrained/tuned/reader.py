"""From raw texts or images to a classifier's inputs."""

import dataclasses
import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.text.backbone import TextBackbone
from jaxunlearn.pretrained.tuned.heads import classes_of


@dataclasses.dataclass(frozen=True)
class Reader:
    """Texts become "input_ids" and an "attention_mask", and images become uint8 pixels of one size.

    The backbone's files are those of the classifier, so they name its classes too.
    """

    backbone: Backbone

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        return classes_of(self.backbone.config)[1]

    @cached_property
    def digest(self) -> str:
        each = [(name, hashlib.sha256(content).hexdigest()) for name, content in sorted(self.backbone.files.items())]
        return hashlib.sha256(repr(each).encode()).hexdigest()

    @property
    def example(self) -> Batch:
        return np.array([""], object) if isinstance(self.backbone, TextBackbone) else np.zeros((1, 8, 8, 3), np.uint8)

    def __call__(self, rows: Batch, ids: Any = None) -> Batch:
        if not isinstance(rows, np.ndarray):
            raise InputError(f"This model takes one raw text or image a row, not a {type(rows).__name__}. Pass a list.")
        if not len(rows):
            return batches.take(self(self.example), slice(0))
        backbone, prepared = self.backbone, []
        for at, row in enumerate(rows):
            try:
                prepared.append(backbone.tokens(row) if isinstance(backbone, TextBackbone) else backbone.prepared(row))
            except InputError as error:
                raise InputError(f"The row with id {listed([at if ids is None else ids[at]])} {error}") from error
        return _padded(prepared, backbone.max_tokens) if isinstance(backbone, TextBackbone) else np.stack(prepared)


def _padded(texts: list[Any], most: int) -> dict[str, np.ndarray]:
    """To the next of 16, 24, 32, 48, 64 and so on. Each length costs a compilation, and each spare token some work."""
    lengths = np.array(list(map(len, texts)))
    width = batches.bucket(longest := int(lengths.max()))
    width = 3 * width // 4 if width > 16 and 4 * longest <= 3 * width else width
    mask = np.arange(min(width, most)) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(texts)
    return {"input_ids": tokens, "attention_mask": mask}
