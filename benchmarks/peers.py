"""Making PyTorch's libraries importable, for the benchmarks and the tests that compare with them."""

import sys
from importlib.util import find_spec


def mend_torchvision() -> None:
    """Call it before importing timm or a model of transformers, which import torchvision if it is installed.

    PyPI's torchvision is built for CUDA. Beside a PyTorch that is not, it cannot load its operators for detection, and
    then fails over two of them. Its transforms use none, so it is enough to declare those two.
    """
    if find_spec("torchvision") is None:
        return
    import torch

    try:
        import torchvision
    except RuntimeError:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        import torchvision  # noqa: F401
