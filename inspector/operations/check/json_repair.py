"""JSON that its loader refuses, and that has only one reading."""

import json
import re

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[}}\]])|(\".*)", re.DOTALL)
"""Steps over strings, an unclosed one included, and over a comma that follows nothing."""


def repaired(data: bytes) -> bytes | None:
    """In plain UTF-8 and without trailing commas, and otherwise as it was. None if that does not make it an object."""
    try:
        text = data.decode(json.detect_encoding(data))
        text = _TRAILING_COMMA.sub(lambda match: match[1] or match[2] or "", text)
        return text.encode() if isinstance(json.loads(text), dict) else None
    except (ValueError, RecursionError):
        return None
