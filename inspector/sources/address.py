"""One string from the user, read as a Hub repo, a URL, a local path or the demo."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from inspector.errors import NotFoundError, SourceError

DEMOS = ("demo", "demo-damaged")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_QUOTES = "\"'`“”‘’<>"  # noqa: RUF001 - curly quotes come along when an address is pasted from prose
_NAME = re.compile(r"\w(?:[\w.-]{0,94}\w)?", re.ASCII)
_SPECIAL_REF = re.compile(r"refs/(?:pr/\d+|convert/[\w.-]+)")
_FILE_PAGES = ("tree", "blob", "resolve", "raw", "blame", "commit", "commits")
_LOOKS_LIKE_FILE = re.compile(r"\.(safetensors|gguf|bin|pt2?|pth|ckpt|onnx|np[yz]|jit|json)$", re.IGNORECASE)
_FORMS = "Give a Hub repo (owner/name), a Hub or file URL, a local path, or `demo`."


@dataclass(frozen=True)
class HubAddress:
    repo: str
    kind: str = "model"
    revision: str | None = None
    path: str = ""


@dataclass(frozen=True)
class UrlAddress:
    url: str


@dataclass(frozen=True)
class DemoAddress:
    name: str


@dataclass(frozen=True)
class UploadAddress:
    path: str


Address = HubAddress | UrlAddress | DemoAddress | UploadAddress | Path


def tidy(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip(_QUOTES).strip()


def parse(text: str, *, endpoint: str, public: bool) -> Address:
    """On a public server the disk is never consulted, so an answer cannot reveal which paths exist."""
    given, text = text, tidy(text)
    if not text or "\0" in text:
        raise SourceError(f"No source was given. {_FORMS}")
    if text in DEMOS:
        return DemoAddress(text)
    if text.startswith("upload:"):
        return UploadAddress(text.removeprefix("upload:"))
    if not public:
        for candidate in (given, text):
            if os.path.exists(local := os.path.expanduser(candidate)):
                return Path(local)
    address = _parse_remote(text, endpoint)
    if isinstance(address, HubAddress):
        return address
    if public:
        raise SourceError(
            "This public server opens Hub repos, uploads and `demo` only. "
            "For a local path or another URL, run Weight Inspector on your own machine."
        )
    if address:
        return address
    if text.lower().startswith("file:"):
        from urllib.request import url2pathname

        text = url2pathname(urlsplit(text).path)
        if os.path.exists(text):
            return Path(text)
    raise NotFoundError(f"There is no file or folder at {text}, and it is not a repo name. {_FORMS}")


def _parse_remote(text: str, endpoint: str) -> HubAddress | UrlAddress | None:
    if text.startswith("hf://"):
        return _parse_repo(text.removeprefix("hf://"))
    if text.lower().split("/")[0] in _HUB_HOSTS:
        text = "https://" + text
    if not re.match(r"https?://", text, re.IGNORECASE):
        # A bare `model.pt` is a mistyped path, but repos named like `owner/model.gguf` exist.
        return None if "/" not in text and _LOOKS_LIKE_FILE.search(text) else _parse_repo(text)
    try:
        url = urlsplit(text)
        _ = url.port
    except ValueError:
        raise SourceError(f"That URL is malformed. {_FORMS}") from None
    if url.hostname in _HUB_HOSTS:
        return _parse_page(url.path)
    if text.startswith(endpoint + "/") and (page := _parse_page(urlsplit(text.removeprefix(endpoint)).path, False)):
        return page
    return UrlAddress(text)


def _split_kind(path: str) -> tuple[str, str]:
    prefix, _, rest = path.partition("/")
    return (prefix[:-1], rest) if prefix in ("datasets", "spaces", "models") and "/" in rest else ("model", path)


def _split_revision(text: str) -> tuple[str, str]:
    special = _SPECIAL_REF.match(text)
    revision = special[0] if special else text.partition("/")[0]
    return unquote(revision), text[len(revision) :].strip("/")


def _parse_repo(text: str) -> HubAddress | None:
    kind, text = _split_kind(text.rstrip("/"))
    repo, marked, rest = text.partition("@")
    if marked and repo.count("/") <= 1:
        revision, path = _split_revision(rest)
        return _checked(HubAddress(repo, kind, revision or None, path))
    parts = text.split("/")
    if len(parts) > 3 and parts[2] in ("tree", "blob", "resolve"):
        return _parse_page(text if kind == "model" else f"{kind}s/{text}", False)
    return _checked(HubAddress("/".join(parts[:2]), kind, None, "/".join(parts[2:])))


def _parse_page(path: str, required: bool = True) -> HubAddress | None:
    kind, path = _split_kind(path.strip("/"))
    parts = path.split("/")
    length = 1 if len(parts) > 2 and parts[1] in _FILE_PAGES and parts[2] not in _FILE_PAGES else 2
    page, rest = parts[length : length + 1], "/".join(parts[length + 1 :])
    revision, inner = _split_revision(rest) if page and page[0] in _FILE_PAGES else ("", "")
    address = _checked(HubAddress("/".join(parts[:length]), kind, revision or None, unquote(inner)))
    if required and not address:
        raise SourceError(f"That Hub URL does not name a repo. {_FORMS}")
    return address


def _checked(address: HubAddress) -> HubAddress | None:
    named = all(_NAME.fullmatch(part) for part in address.repo.split("/"))
    escapes = {".", ".."} & {*address.path.split("/"), *(address.revision or "").split("/")}
    return address if named and not escapes else None
