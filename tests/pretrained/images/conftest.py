import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxunlearn.pretrained.encoder import backbone_in


def write_resnet(folder):
    """A tiny random ResNet in timm's format, made without PyTorch."""
    rng = np.random.default_rng(0)
    sizes = {"model_args": {"layers": [1] * 4, "channels": [8] * 4}, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", **sizes}))

    def drawn(leaf):
        values = rng.uniform(0.3, 1, leaf.shape) if leaf.ndim == 1 else rng.normal(0, 0.1, leaf.shape)
        return values.astype(np.float32)

    backbone = backbone_in(folder)
    save_file(backbone.weight_map.write(jax.tree.map(drawn, backbone.abstract[1])), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory):
    return write_resnet(tmp_path_factory.mktemp("resnet"))
