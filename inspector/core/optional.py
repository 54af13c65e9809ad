"""Packages that only some features need, and that a light install or a plain one lacks."""

import importlib
from typing import Any

from inspector.errors import UsageError

# transformers imports without torch, and fails only when a model is built.
_NEEDS_TORCH = ("transformers",)


def require(module: str, extra: str | None, purpose: str) -> Any:
    """The module, or an error with the command that brings it. `extra` is None for what `pip install .` brings."""
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        target = f'".[{extra}]"' if extra else "."
        cause = "" if error.name == module else f", which cannot be imported ({error})"
        raise UsageError(
            f"{purpose} needs {module}{cause}. In the project's folder, run `pip install {target}`."
        ) from None
    if module in _NEEDS_TORCH:
        require("torch", None, purpose)
    return imported
