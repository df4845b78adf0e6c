"""Figures as text."""

from collections.abc import Mapping
from typing import Any


def rounded(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if abs(value) >= 1e-3 else f"{value:.6f}"


def duration(seconds: float) -> str:
    return f"{rounded(seconds)} s" if seconds >= 0.9995 else f"{rounded(seconds * 1e3)} ms"


def spread(timing: Mapping[str, Any], steps: int = 1) -> str:
    """A `Timing`'s median, with its quickest and slowest samples."""
    low, high = (duration(each / steps) for each in timing["spread"])
    return duration(timing["median"] / steps) + (f" ({low} to {high})" if len(timing["samples"]) > 1 else "")


def times(ratio: float | None) -> str:
    if ratio is None:
        return "no speed-up"
    return f"{ratio:,.0f}×" if ratio >= 9.95 else f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.2f}×"


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def quality(figures: Mapping[str, float]) -> str:
    def shown(name: str, value: float) -> str:
        return percent(value) if name.endswith("accuracy") else f"{value:.0e}" if name == "distance" else rounded(value)

    return ", ".join(f"{name.replace('_', ' ')} {shown(name, value)}" for name, value in figures.items())


def machine(result: Mapping[str, Any]) -> str:
    hardware, versions = result["hardware"], result["versions"]
    cores = "one core" if hardware["cores"] == 1 else f"{hardware['cores']} cores"
    parts = [f"{hardware['processor']}, {cores}, {hardware['memory_gib']:g} GiB"]
    if hardware["backend"] != "cpu":
        parts.append(f"{len(hardware['devices'])} × {hardware['devices'][0]}")
    names = {"python": "Python", "jax": "JAX", "torch": "PyTorch", "transformers": "transformers"}
    return "; ".join(
        [*parts, ", ".join(f"{title} {versions[name]}" for name, title in names.items() if name in versions)]
    )
