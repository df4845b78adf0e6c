"""What a benchmark may need besides this checkout. Each need returns the reason why it is not met, or None."""

import argparse
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.record import alone
from jaxunlearn.experiment.results.environment import environment

Need = Callable[[], str | None]

_REMEDIES = {
    **dict.fromkeys(("peft", "sentence_transformers", "timm", "torch", "torchvision", "transformers"), "make peers"),
    # It asks for torchvision, which it never imports and which would bring another PyTorch.
    "kronfluence": "pip install --no-deps kronfluence accelerate einops einconv",
}


@cache
def hardware() -> dict[str, Any]:
    """Asked in another process, so that this one does not take the accelerator from those that it starts."""
    return alone(environment)["hardware"]


def package(name: str) -> Need:
    remedy = _REMEDIES.get(name, "make install")
    return lambda: None if find_spec(name) else f"{name} is not installed (`{remedy}` installs it)"


def file(path: Path) -> Need:
    return lambda: None if path.is_file() else f"{path} is missing"


def pretrained(name: str) -> Need:
    def need() -> str | None:
        if reason := package("huggingface_hub")():
            return reason
        from huggingface_hub import try_to_load_from_cache

        if isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            return None
        return f"{name} is not in the Hugging Face cache (`ju.lm.load` downloads it)"

    return need


def cpu() -> str | None:
    backend = hardware()["backend"]
    reason = f"its peer runs only on the CPU, and JAX is on the {backend} (JAX_PLATFORMS=cpu runs both there)"
    return None if backend == "cpu" else reason


def torch_beside_jax() -> str | None:
    """PyTorch, on the device that JAX uses."""
    if (reason := package("torch")()) or (backend := hardware()["backend"]) == "cpu":
        return reason
    return None if backend == "gpu" and _torch_has_gpu() else f"PyTorch cannot use the {backend} that JAX is on"


@cache
def _torch_has_gpu() -> bool:
    return alone(_ask_torch)


def _ask_torch() -> bool:
    import torch

    return torch.cuda.is_available()


def unmet(*needs: Need) -> str | None:
    return next((reason for need in needs if (reason := need())), None)


def require(parser: argparse.ArgumentParser, *needs: Need) -> None:
    if reason := unmet(*needs):
        parser.error(f"Not run: {reason}.")
