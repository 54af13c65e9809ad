"""Older NeMo keeps a folder for each rank, and only for a model that is split. Such pieces are not put together."""

import re
from dataclasses import replace

from inspector import formats
from inspector.core.manifest import Manifest
from inspector.formats import checks
from inspector.formats.split.group import Folder, Group, SplitFormat


def _alone(group: Group, folder: Folder) -> Manifest:
    manifest = formats.parse(folder.header(group.path))
    fact = f"{group.path} is one rank's piece of a split model."
    piece = checks.LONE_PIECE.found(fact, remedy="Merge the ranks with NeMo, and open the result.")
    return replace(manifest, findings=(piece, *manifest.findings))


NEMO = SplitFormat(
    re.compile(r"(?:^|/)(?:mp_rank_\d+|tp_rank_\d+_pp_rank_\d+)/model_weights\.ckpt$"),
    lambda paths: (Group(path, (path,), _alone, may_be_whole=True) for path in paths),
)
