"""Where the base that an adapter's config names may be read from."""

import os
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import SourceError
from inspector.sources import address
from inspector.sources.base import Source
from inspector.sources.local import LocalSource


def find(adapter: Checkpoint, name: str, revision: object) -> Source | None:
    """A config may come from anyone, so only an adapter on the user's own disk may point at that disk."""
    access = adapter.access
    is_local = type(adapter.files.source) is LocalSource and not access.public
    is_network_share = name.replace("\\", "/").startswith("//")
    if is_local and not is_network_share and os.path.isfile(os.path.join(name, "config.json")):
        return LocalSource(Path(name))
    pinned = f"{name}@{revision}" if revision and isinstance(revision, str) else name
    try:
        where = address.parse(pinned, endpoint=access.endpoint, public=True)
    except SourceError:
        return None
    if not isinstance(where, address.HubAddress) or where.repo != name:
        return None
    from inspector.sources.hub.source import open_hub

    return open_hub(where, access, adapter.job)
