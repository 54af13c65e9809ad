"""The tokenizer in a GGUF's metadata."""

from inspector.formats.gguf.fields import Fields
from inspector.sources.header import HeaderReader

_TOKENS, _TOKEN_TYPES, _UNUSED_TYPE = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", 5


def tokens(reader: HeaderReader) -> dict[int, str]:
    fields = Fields(reader)
    fields.length()
    found = dict(fields.pairs((_TOKENS, _TOKEN_TYPES)))
    unused = {token for token, kind in enumerate(found.get(_TOKEN_TYPES, ())) if kind == _UNUSED_TYPE}
    return {token: str(text) for token, text in enumerate(found.get(_TOKENS, ())) if token not in unused}
