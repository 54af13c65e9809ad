"""Packages that only some features need."""

import importlib
from typing import Any

from inspector.errors import UsageError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(
            f'{purpose} needs {module}. In the project\'s folder, run `pip install ".[{extra}]"`.'
        ) from None
