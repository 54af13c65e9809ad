"""From an address to pinned files that give exact byte ranges."""

import os
from pathlib import Path
from typing import BinaryIO

from inspector.core import optional
from inspector.core.job import Job
from inspector.errors import FormatError, NotFoundError, SourceError
from inspector.sources import address, tar
from inspector.sources.access import Access
from inspector.sources.base import Source, sibling
from inspector.sources.local import FileSet, LocalSource, OpenedFile, UploadSource

SourceLike = str | os.PathLike[str] | BinaryIO | Source


def open_source(given: SourceLike, access: Access, job: Job) -> Source:
    if isinstance(given, Source):
        return given
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    parts = tar.split_address(address.tidy(text))
    if parts and not access.public and os.path.exists(text):
        parts = None
    source = _open(parts[0] if parts else given, access, job)
    if not tar.may_be_tar(source.target) or not source.has(source.target, job):
        return source
    from inspector.sources.tar.source import open_tar

    inside = open_tar(source, source.target, parts[1] if parts else "", access, job)
    if parts and not inside:
        raise FormatError(f"{source.target} is no tar archive. Leave out `{tar.INSIDE}{parts[1]}`.")
    return inside or source


def _open(given: str | os.PathLike[str] | BinaryIO, access: Access, job: Job) -> Source:
    if isinstance(given, str):
        where = address.parse(given, endpoint=access.endpoint, public=access.public)
        try:
            return _open_address(where, access, job)
        except NotFoundError as error:
            folder = given.partition("/")[0]
            may_be_a_path = isinstance(where, address.HubAddress) and not access.public and os.path.isdir(folder)
            if may_be_a_path and type(error) is NotFoundError:
                raise NotFoundError(f"The folder {folder} has no {given[len(folder) + 1 :]}. {error}") from None
            raise
    if access.public:
        raise SourceError("This public server opens Hub repos, uploads and `demo` only.")
    if isinstance(given, os.PathLike):
        path = Path(os.path.expanduser(given))
        if not os.path.exists(path):
            raise NotFoundError(f"There is no file or folder at {path}. Check the path.")
        return LocalSource(path)
    file = OpenedFile(given)
    return FileSet(file.name, {file.name: file}, job)


def _open_address(where: address.Address, access: Access, job: Job) -> Source:
    # Imported on demand: the HTTP stack would double the start-up time for a local file.
    if isinstance(where, Path):
        return LocalSource(where)
    if isinstance(where, address.UploadAddress):
        path = sibling("", where.path)
        if not (access.uploads and path and os.path.exists(access.uploads / path)):
            raise NotFoundError("That upload is gone: uploads last only while their page is open. Upload it again.")
        return UploadSource(access.uploads, path)
    if isinstance(where, address.DemoAddress):
        from inspector.sources.demo import DemoSource

        return DemoSource(where.name, job)
    if isinstance(where, address.UrlAddress):
        from inspector.sources.http.url import UrlSource

        return UrlSource(where.url)
    if isinstance(where, address.CloudAddress):
        optional.require("obstore", "cloud", f"Reading {where.cloud}://")
        from inspector.sources.cloud.source import CloudSource

        return CloudSource(where, job)
    from inspector.sources.hub.source import open_hub

    return open_hub(where, access, job)
