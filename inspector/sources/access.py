"""Who is asking, and what they may reach."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants

from inspector.errors import TokenError
from inspector.sources.cache import Cache


def checked_token(text: str) -> str:
    """HTTP libraries quote a malformed header in their errors, so a bad token must never reach one."""
    token = text.strip().strip("\"'").removeprefix("Bearer ").strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise TokenError(
            "That is not a Hub token: it is empty, or holds spaces or unusual characters. "
            "Copy it again from https://huggingface.co/settings/tokens."
        )
    return token


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


@dataclass(frozen=True)
class Access:
    """`token` is the caller's own. With `fallback`, `HF_TOKEN` or the saved login stands in where there is none.

    On a `public` server that stand-in opens public repos only, unless `share_token` is set.
    """

    token: str | None = field(default=None, repr=False)
    fallback: bool = True
    public: bool = False
    share_token: bool = False
    endpoint: str = field(default_factory=_endpoint)
    cache: Cache = field(default_factory=Cache)
    uploads: Path | None = None

    def own_token(self) -> str | None:
        return checked_token(self.token) if self.token else None

    def fallback_token(self) -> str | None:
        if not self.fallback or constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            return None
        from huggingface_hub.utils import get_token

        try:
            token = get_token()
        except NotADirectoryError:  # HF_HOME is a file, so no login is saved there.
            return None
        except (OSError, UnicodeError):
            raise TokenError(
                f"The saved login at {constants.HF_TOKEN_PATH} cannot be read. Remove it, or set HF_TOKEN."
            ) from None
        return checked_token(token) if token else None
