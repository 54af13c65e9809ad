"""One string from the user, read as a Hub repo, a URL, a place in a bucket, a local path or the demo."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from inspector.errors import NotFoundError, SourceError
from inspector.sources.cloud import address as cloud
from inspector.sources.cloud.address import CloudAddress

DEMOS = ("demo", "demo-damaged")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_KINDS = ("models", "datasets", "spaces", "buckets")
_QUOTES = "\"'`“”‘’<>"  # noqa: RUF001 - curly quotes come along when an address is pasted from prose
_NAME = re.compile(r"\w(?:[\w.-]{0,94}\w)?", re.ASCII)
_SPECIAL_REF = re.compile(r"refs/(?:pr/\d+|convert/[\w.-]+)")
_TAGGED = re.compile(r"(?P<repo>[^/:]+/[^/:]+):(?P<quant>[\w.-]+)")
_FILE_PAGES = ("tree", "blob", "resolve", "raw", "blame", "commit", "commits")
_LOOKS_LIKE_FILE = re.compile(r"\.[a-z][a-z0-9]*$", re.IGNORECASE)
_FORMS = "Give a Hub repo (owner/name), a Hub or file URL, a local path, or `demo`."


@dataclass(frozen=True)
class HubAddress:
    repo: str
    kind: str = "model"
    revision: str | None = None
    path: str = ""
    quant: str | None = None


@dataclass(frozen=True)
class UrlAddress:
    url: str


@dataclass(frozen=True)
class DemoAddress:
    name: str


@dataclass(frozen=True)
class UploadAddress:
    path: str


Address = HubAddress | UrlAddress | CloudAddress | DemoAddress | UploadAddress | Path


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
    if cloud.is_cloud(text):
        if public:
            raise SourceError(
                "This public server opens Hub repos, uploads and `demo` only. "
                "For a bucket, run Weight Inspector on your own machine, where your credentials are."
            )
        return cloud.parse(text)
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
    if text.lower().split("/")[0] in _HUB_HOSTS:
        text = "https://" + text
    if not re.match(r"https?://", text, re.IGNORECASE):
        # A bare `model.pt` is a mistyped path, but repos named like `owner/model.gguf` exist.
        if "/" not in text and _LOOKS_LIKE_FILE.search(text):
            return None
        text, _, shown = text.removeprefix("hf://").partition("?show_file_info=")
        return _at_shown_file(_parse_repo(text), f"show_file_info={shown}")
    try:
        url = urlsplit(text)
        _ = url.port
    except ValueError:
        raise SourceError(f"That URL is malformed. {_FORMS}") from None
    if url.hostname in _HUB_HOSTS:
        if not (page := _at_shown_file(_parse_page(url.path), url.query)):
            raise SourceError(f"That Hub URL does not name a repo. {_FORMS}")
        return page
    if text.startswith(endpoint + "/"):
        return _at_shown_file(_parse_page(urlsplit(text.removeprefix(endpoint)).path), url.query) or UrlAddress(text)
    return UrlAddress(text)


def _at_shown_file(address: HubAddress | None, query: str) -> HubAddress | None:
    """The Hub's own tensor viewer names its file in the query."""
    shown = parse_qs(query).get("show_file_info")
    return _checked(replace(address, path=shown[0])) if address and shown else address


def _split_kind(path: str) -> tuple[str, str]:
    prefix, _, rest = path.partition("/")
    return (prefix[:-1], rest) if prefix in _KINDS and "/" in rest else ("model", path)


def _split_revision(text: str) -> tuple[str, str]:
    special = _SPECIAL_REF.match(text)
    revision = special[0] if special else text.partition("/")[0]
    return unquote(revision), text[len(revision) :].strip("/")


def _parse_repo(text: str) -> HubAddress | None:
    kind, text = _split_kind(text.rstrip("/"))
    if kind == "bucket":
        owner, name, *path_parts = text.split("/")
        return _checked(HubAddress(f"{owner}/{name}", kind, None, "/".join(path_parts)))
    if (tagged := _TAGGED.fullmatch(text)) and (address := _parse_repo(tagged["repo"])):
        return replace(address, kind=kind, quant=tagged["quant"])
    repo, marked, rest = text.partition("@")
    if marked and repo.count("/") <= 1:
        revision, path = _split_revision(rest)
        return _checked(HubAddress(repo, kind, revision or None, path))
    parts = text.split("/")
    if len(parts) > 3 and parts[2] in ("tree", "blob", "resolve"):
        return _parse_page(text if kind == "model" else f"{kind}s/{text}")
    return _checked(HubAddress("/".join(parts[:2]), kind, None, "/".join(parts[2:])))


def _parse_page(path: str) -> HubAddress | None:
    if _TAGGED.fullmatch(path.strip("/")):
        return _parse_repo(path.strip("/"))
    kind, path = _split_kind(path.strip("/"))
    parts = path.split("/")
    if kind == "bucket":
        inner = "/".join(parts[3:]) if len(parts) > 2 and parts[2] in _FILE_PAGES else ""
        return _checked(HubAddress("/".join(parts[:2]), kind, None, unquote(inner)))
    length = 1 if len(parts) > 2 and parts[1] in _FILE_PAGES and parts[2] not in _FILE_PAGES else 2
    page, rest = parts[length : length + 1], "/".join(parts[length + 1 :])
    revision, inner = _split_revision(rest) if page and page[0] in _FILE_PAGES else ("", "")
    return _checked(HubAddress("/".join(parts[:length]), kind, revision or None, unquote(inner)))


def _checked(address: HubAddress) -> HubAddress | None:
    named = all(_NAME.fullmatch(part) for part in address.repo.split("/"))
    escapes = {".", ".."} & {*address.path.split("/"), *(address.revision or "").split("/")}
    return address if named and not escapes else None
