"""How this server is set up, from the environment."""

import ipaddress
import os
from dataclasses import dataclass

from inspector.errors import UsageError


def _switch(name: str) -> bool | None:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{name} must be 1 or 0, not {text!r}.")
    return text in ("1", "true", "yes", "on") if text else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Settings:
    host: str
    public: bool
    share_token: bool

    @classmethod
    def from_environment(cls, host: str | None = None) -> "Settings":
        on_space = bool(os.environ.get("SPACE_ID"))
        host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if on_space else "127.0.0.1")
        reachable = on_space or not _is_loopback(host) or bool(_switch("GRADIO_SHARE"))
        public = _switch("INSPECTOR_PUBLIC")
        return cls(host, reachable if public is None else public, bool(_switch("INSPECTOR_SHARE_TOKEN")))
