"""Optional dependencies."""

import shlex
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import UnsupportedError


def require_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install it. The command takes a path because the project is not on PyPI."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        root = Path(__file__).parents[2]
        in_checkout = (root / "pyproject.toml").exists()
        target = shlex.quote(f"{root if in_checkout else 'PATH/TO/YOUR/CLONE/OF/jaxunlearn'}[{extra}]")
        command = f"pip install {'-e ' if in_checkout else ''}{target}"
        raise UnsupportedError(f"This needs {module}, from the {extra!r} extra. Install it with: {command}") from error
