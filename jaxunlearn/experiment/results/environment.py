"""The hardware and software that a figure was measured on."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import joblib
import psutil

_PACKAGES = ("jaxunlearn", "jax", "jaxlib", "numpy", "scipy", "scikit-learn", "flax", "optax")


def environment(*packages: str) -> dict[str, Any]:
    """Hardware and versions as JSON, with those of any further `packages`. It holds no host name and no path."""
    return {
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": _processor(),
            "cores": joblib.cpu_count(),  # unlike os.cpu_count, it heeds a container's quota
            "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
            "backend": jax.default_backend(),
            "devices": [device.device_kind for device in jax.devices()],
        },
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _PACKAGES + packages},
        },
    }


def _processor() -> str:
    # On Linux, platform.processor() gives only the architecture.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
