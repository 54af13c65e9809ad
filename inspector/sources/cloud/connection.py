"""What a cloud's settings come to: where its server is, and who is asking.

obstore asks the instance-metadata service whenever it is given no credentials, and has no switch against that. So
each cloud's module decides for itself, and hands obstore either credentials or `anonymous()`.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from inspector.errors import CredentialsError, UsageError


@dataclass(frozen=True)
class Place:
    """The part of the settings that holds no secret. It goes into cache keys and to Dask workers."""

    endpoint: str | None = None
    region: str | None = None
    account: str | None = None


@dataclass(frozen=True)
class Connection:
    store: Any = field(repr=False)
    place: Place
    login: str | None
    """Where the credentials came from, in words. None if there are none."""


def setting(*names: str) -> str | None:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def is_on(*names: str) -> bool:
    return any((setting(name) or "").lower() in ("1", "true", "yes", "on") for name in names)


def may_ask_metadata() -> bool:
    return not is_on("INSPECTOR_NO_INSTANCE_METADATA")


def firmware(name: str) -> str:
    """A cloud's machines say so here, which spares all others the wait for a metadata service."""
    try:
        return Path("/sys/class/dmi/id", name).read_text().strip()
    except (OSError, UnicodeError):
        return ""


def anonymous() -> dict[str, Any]:
    """The provider is never called. It takes the place of obstore's own search."""

    def no_credentials() -> NoReturn:
        raise CredentialsError("There are no credentials.")

    return {"skip_signature": True, "credential_provider": no_credentials}


def checked_endpoint(url: str | None, origin: str) -> str | None:
    if not url:
        return None
    try:
        parts = urlsplit(url)
        is_plain = parts.port != 0 and "@" not in url and not parts.query and " " not in url
        if is_plain and parts.scheme in ("http", "https") and parts.hostname:
            return url.rstrip("/")
    except ValueError:
        pass
    raise UsageError(f"The endpoint in {origin} is malformed. Write it as https://HOST[:PORT], without a password.")


def checked_secret(value: str, origin: str) -> str:
    """obstore panics, and prints to the terminal, on a header that HTTP does not allow."""
    if not (value.isascii() and value.isprintable()):
        raise CredentialsError(f"The credentials in {origin} hold unusual characters. Copy them again.")
    return value


def client_options(place: Place) -> dict[str, Any]:
    """Silence is limited rather than the whole request, so that a slow line still gets its range."""
    patience = setting("HF_HUB_DOWNLOAD_TIMEOUT") or ""
    seconds = int(patience) if patience.isdecimal() and int(patience) else 20
    return {
        "allow_http": (place.endpoint or "").startswith("http:"),
        "connect_timeout": f"{500 * seconds}ms",
        "read_timeout": f"{seconds}s",
        "timeout": "1h",
        "user_agent": "weight-inspector",
    }


def no_retries() -> Any:
    """Ours can be stopped, and are told to the user."""
    return {"max_retries": 0}
