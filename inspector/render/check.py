"""A check as JSON."""

from inspector.operations.check.result import Check
from inspector.render.documents import Document, plain


def document(result: Check) -> Document:
    return {name: plain(getattr(result, name)) for name in ("verdict", "loads", "findings", "checked")}
