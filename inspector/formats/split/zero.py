"""DeepSpeed ZeRO 1 to 3: the ranks' flat FP32 partitions and moments, as the parameters that they were."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from inspector.core import limits
from inspector.core.findings import Finding
from inspector.core.manifest import Manifest
from inspector.errors import FormatError
from inspector.formats.split import joining, zero_files
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.formats.split.mixing import MIXED_SAVES
from inspector.formats.split.saved_rank import RankReader
from inspector.formats.split.unjoined import UNJOINED, side_by_side
from inspector.formats.split.zero_files import ModelFile, OptimiserFile
from inspector.formats.split.zero_save import LABEL, Save, usual

_MOST_RANKS = 10_000
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_OF_A_RANK = re.compile(
    r"(?P<prefix>bf16_)?zero_pp_rank_(?P<rank>0|[1-9]\d{0,3})_mp_rank_00_(?P<kind>optim|model)_states"
)
_NAMES = re.compile(
    r"(?:^|/)(?:(?:(?:bf16_)?zero_pp_rank_\d+_?|(?:layer_\d+_)?expert_\d+_|expp_rank_\d+_)?"
    r"mp_rank_\d+_?(?:optim|model)_states|layer_\d+(?:-model_\d+)?-model_states)\.pt$"
    r"|(?:^|/)(?P<universal>zero/(?:[^/]+/(?:fp32|exp_avg|exp_avg_sq|step)|optimizer_state)\.pt)$"
)


def _groups(paths: list[str]) -> Iterator[Group]:
    folders, universal = defaultdict(list), defaultdict(list)
    for path in paths:
        if (match := _NAMES.search(path)) and match["universal"]:
            universal[path[: match.start()]].append(path)
        else:
            folders[posixpath.dirname(path)].append(path)
    for folder, files in folders.items():
        # Before stage 3 the model's file has all the weights in 16 bits, and is a checkpoint by itself.
        pieces = [path for path in files if posixpath.basename(path) != _WHOLE_MODEL]
        if folder in universal:
            yield Group(files[0], (*files, *universal[folder]), _unsupported)
        elif not all(map(_rank_in, pieces)):
            yield Group(files[0], tuple(files), _unsupported)
        elif pieces:
            yield Group(pieces[0], tuple(pieces), _assemble, always_pieces=True)


def _rank_in(path: str) -> re.Match[str] | None:
    return _OF_A_RANK.fullmatch(posixpath.basename(path).removesuffix(".pt"))


def _unsupported(group: Group, folder: Folder) -> Manifest:
    here = [path for path in group.files if posixpath.dirname(path) == posixpath.dirname(group.path)]
    if len(here) < len(group.files):
        why = "it is a universal checkpoint, whose zero/ folder is not read"
    elif any("expert_" in posixpath.basename(path) for path in here):
        why = "its experts are spread over ranks"
    else:
        why = "it is tensor or pipeline parallel"
    return side_by_side(LABEL, group.path, folder.parse_each(here), _unjoined(why))


def _unjoined(why: str) -> Finding:
    return UNJOINED.found(f"This DeepSpeed checkpoint is not put together, because {why}.")


def _assemble(group: Group, folder: Folder) -> Manifest:
    home = posixpath.dirname(group.path)
    named = [match for path in group.files if (match := _rank_in(path))]
    prefixes = {match["prefix"] or "" for match in named if match["kind"] == "optim"}
    whole_model = posixpath.join(home, _WHOLE_MODEL)

    def as_stored(why: Finding) -> Manifest:
        paths = [*filter(folder.has, [whole_model]), *group.files]
        return side_by_side(LABEL, group.path, folder.parse_each(paths), why)

    if len(prefixes) > 1:
        return as_stored(MIXED_SAVES.found("The ranks' files are there both with and without `bf16_`."))

    def path_of(kind: str, rank: int) -> str:
        prefix = min(prefixes, default="") if kind == "optim" else ""
        return posixpath.join(home, f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")

    read_model = partial(zero_files.read_model, RankReader())
    read_optimiser = partial(zero_files.read_optimiser, RankReader())
    present = sorted({int(match["rank"]) for match in named})
    optimisers = folder.read_each([path_of("optim", rank) for rank in present], read_optimiser)
    sound = [each for each in optimisers.values() if isinstance(each, OptimiserFile)]
    marks = usual([each.marks for each in sound])
    is_stage_3 = marks["zero_stage"] == 3 if sound else any(match["kind"] == "model" for match in named)
    models = folder.read_each([path_of("model", rank) for rank in present] if is_stage_3 else [whole_model], read_model)
    if not (model := next((each for each in models.values() if isinstance(each, ModelFile)), None)):
        cause = f"{next(iter(models.values()))} Without it no parameter has a name or a shape."
        return as_stored(joining.lost_rank(cause, ()))
    if model.unsupported:
        return as_stored(_unjoined(model.unsupported))
    if not sound:
        return as_stored(joining.lost_rank(f"{next(iter(optimisers.values()))} No rank's partition can be read.", ()))
    limits.enforce(group.path, "ranks", marks["ranks"], _MOST_RANKS)
    absent = sorted(set(range(marks["ranks"])) - set(present))
    optimisers |= folder.read_each([path_of("optim", rank) for rank in absent], read_optimiser)
    models |= folder.read_each([path_of("model", rank) for rank in absent if is_stage_3], read_model)
    ranks = range(marks["ranks"])
    optimisers = {path: optimisers[path] for path in (path_of("optim", rank) for rank in ranks)}
    models = {path: models[path] for path in (path_of("model", rank) for rank in ranks)} if is_stage_3 else models
    spare = [path for path in group.files if path not in optimisers and path not in models]
    try:
        return Save(group.path, marks, optimisers, models, spare).manifest()
    except FormatError as error:
        return as_stored(MIXED_SAVES.found(str(error)))


ZERO = SplitFormat(_NAMES, _groups)
