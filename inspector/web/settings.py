"""How this server is set up, from the environment."""

import ipaddress
import os
from dataclasses import Field, dataclass, fields
from typing import Any

from inspector.engine import budget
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
class Limits:
    """The defaults of a public server. None is no limit, as on one's own machine."""

    upload_bytes: int | None = 2_000_000_000
    export_bytes: int | None = 2_000_000_000
    job_bytes: int | None = 20_000_000_000
    disk_bytes: int | None = 20_000_000_000
    jobs_a_visitor: int | None = 4
    heavy_jobs: int | None = 2
    queue: int | None = 20
    file_minutes: int | None = 60
    loaders: int | None = 2

    @classmethod
    def from_environment(cls, public: bool) -> "Limits":
        def read(field: Field[Any]) -> Any:
            name = f"INSPECTOR_{field.name.upper()}"
            if not (text := os.environ.get(name, "").strip()):
                return field.default if public else None
            if not field.name.endswith("bytes") and not text.isdecimal():
                raise UsageError(f"{name} must be a whole number, not {text!r}.")
            try:
                return budget.parse(text)
            except UsageError:
                raise UsageError(f"{name} must be a size such as 500MB, not {text!r}.") from None

        return cls(*map(read, fields(cls)))


@dataclass(frozen=True)
class Settings:
    host: str
    public: bool
    share_token: bool
    oauth: bool
    limits: Limits
    repository: str | None = None
    """A git URL from which visitors can install this."""

    def at_home(self, command: str) -> str:
        """How a visitor does a job with no limits."""
        if self.repository:
            return f"on your own machine, run `pip install git+{self.repository}` and then `{command}`"
        return f"on your own machine, run `pip install .` in a copy of Weight Inspector and then `{command}`"

    @classmethod
    def from_environment(cls, host: str | None = None) -> "Settings":
        on_space = bool(os.environ.get("SPACE_ID"))
        host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if on_space else "127.0.0.1")
        reachable = on_space or not _is_loopback(host) or bool(_switch("GRADIO_SHARE"))
        public = _switch("INSPECTOR_PUBLIC")
        public = reachable if public is None else public
        # Anywhere but on a Space, Gradio's login is a mock that signs everyone in as the operator.
        oauth = on_space and os.environ.get("SYSTEM") == "spaces" and bool(os.environ.get("OAUTH_CLIENT_ID"))
        space = f"https://huggingface.co/spaces/{os.environ['SPACE_ID']}" if on_space else None
        share_token, limits = bool(_switch("INSPECTOR_SHARE_TOKEN")), Limits.from_environment(public)
        return cls(host, public, share_token, oauth, limits, os.environ.get("INSPECTOR_REPOSITORY") or space)
