"""The tensors of one ZeRO save, from the files of its ranks, and what is wrong with those."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from inspector.core import dtypes, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError, InspectorError
from inspector.formats.split import checksums, mixing, zero_layout
from inspector.formats.split.saved_rank import sequence
from inspector.formats.split.unjoined import UNJOINED, all_pickled
from inspector.formats.split.zero_files import WEIGHTS, ModelFile, OptimiserFile
from inspector.formats.split.zero_layout import Layout, restored

UNSAVED_PARAMETER = Rule(
    "unsaved-parameter",
    "warning",
    "files",
    "A ZeRO-3 checkpoint names a parameter of which no rank has values.",
    "It was neither trained nor saved as frozen, so these files alone cannot restore the model.",
    "Take it from the model that the run began with.",
)

LABEL = "deepspeed-zero"
File = TypeVar("File", ModelFile, OptimiserFile)
_RANK = re.compile(r"zero_pp_rank_(\d+)_")


def usual(marks: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Those of most ranks, or in a tie of the first."""
    counted = Counter(tuple(each.items()) for each in marks)
    return dict(counted.most_common(1)[0][0]) if counted else {}


class Save:
    """The files are in the order of their ranks. `spare` are those of ranks that the save did not have."""

    def __init__(
        self,
        file: str,
        marks: Mapping[str, Any],
        optimisers: Mapping[str, OptimiserFile | InspectorError],
        models: Mapping[str, ModelFile | InspectorError],
        spare: Sequence[str],
    ) -> None:
        self._file, self._ranks, self._is_stage_3 = file, len(optimisers), marks["zero_stage"] == 3
        self._optimiser_paths, self._model_paths = list(optimisers), list(models)
        files: dict[str, OptimiserFile | ModelFile | InspectorError] = {**optimisers, **models}
        self._read = {path: each.file.manifest for path, each in files.items() if not isinstance(each, InspectorError)}
        self._lost = {path: str(each) for path, each in files.items() if isinstance(each, InspectorError)}
        self._mixed = {
            path: f"{path} is left over: the save had {words.plural(self._ranks, 'rank')}." for path in spare
        }
        model_marks = usual(each.marks for each in models.values() if isinstance(each, ModelFile))
        self._marks = {key: value for key, value in {**marks, **model_marks}.items() if value is not None}
        self._optimisers: dict[str, OptimiserFile] = self._agreeing(optimisers, marks)
        self._models: dict[str, ModelFile] = self._agreeing(models, model_marks)
        if not (self._optimisers and self._models):
            raise FormatError(next(iter((self._mixed | self._lost).values())))
        self._model = next(iter(self._models.values()))
        self._shapes = {name: shape for group in self._model.groups for name, shape in group.items()}

    def manifest(self) -> Manifest:
        layout = self._layout()
        self._drop_misfits(layout)
        weights = {entry.name: entry for entry in (*self._untrained(), *self._restored(layout, WEIGHTS))}
        for name, target in self._model.shared.items():
            if target in weights and name != target:
                # It goes last, since the first of two names for the same bytes counts as their owner.
                weights.pop(name, None)
                weights[name] = weights[target]._replace(name=name)
        keys = dict.fromkeys(key for each in self._optimisers.values() for key in each.flats if key != WEIGHTS)
        entries = [*weights.values(), *(entry for key in keys for entry in self._restored(layout, key))]
        stored = {path: each.file.entries for files in (self._optimisers, self._models) for path, each in files.items()}
        return Manifest(
            LABEL,
            self._file,
            self._read[self._file].size if self._file in self._read else 0,
            tuple(entries),
            self._marks,
            (*mixing.findings(entries, self._lost.values(), self._mixed.values()), *self._left_out(weights)),
            members=checksums.members_of(
                entries, stored, (entry for each in stored.values() for entry in each.values())
            ),
            pickled=all_pickled(self._read.values()),
            parameter_groups=next((each.groups for each in self._optimisers.values()), ()),
        )

    def _agreeing(self, files: Mapping[str, File | InspectorError], marks: Mapping[str, Any]) -> dict[str, File]:
        agreeing = {}
        for path, each in files.items():
            if isinstance(each, InspectorError):
                continue
            now, then = _RANK.search(posixpath.basename(path)), _RANK.search(each.file.saved_as)
            if key := next((key for key in marks if each.marks.get(key) != marks[key]), None):
                differs = f"its {key} is {each.marks.get(key)}, and other ranks have {marks[key]}"
                self._mixed[path] = f"{path} is from another save: {differs}."
            elif now and then and now[1] != then[1]:
                self._mixed[path] = f"{path} was written by rank {then[1]}, and has been renamed."
            else:
                agreeing[path] = each
        return agreeing

    def _layout(self) -> Layout:
        file = self._model.file.manifest.file
        if not self._is_stage_3:
            paddings = next(iter(self._optimisers.values())).paddings
            return zero_layout.by_group(self._model.groups, paddings, self._ranks, file)
        lengths = (
            {group: flat.numel for group, flat in each.flats[WEIGHTS].items()} for each in self._optimisers.values()
        )
        return zero_layout.by_parameter(self._shapes, list(usual(lengths).values()), self._ranks, file)

    def _drop_misfits(self, layout: Layout) -> None:
        needs, model = layout.needs(), self._model.file.manifest.file
        for rank, path in enumerate(self._optimiser_paths):
            if not (each := self._optimisers.get(path)):
                continue
            fits = each.flats[WEIGHTS].keys() == set(range(len(layout.sizes))) and all(
                group < len(layout.sizes) and needs.get((rank, group), 0) <= flat.numel <= layout.sizes[group]
                for flats in each.flats.values()
                for group, flat in flats.items()
            )
            if not fits:
                self._mixed[path] = f"The partitions in {path} do not fit the parameters that {model} lists."
                del self._optimisers[path]

    def _absent(self, path: str, what: str) -> Entry:
        problem = self._lost.get(path) or self._mixed.get(path) or f"{path} has no {what}."
        return Entry("", dtypes.F32, (), path, 0, 0, problem=problem)

    def _restored(self, layout: Layout, key: str) -> Iterator[Entry]:
        held = [
            each.flats.get(key, {}) if (each := self._optimisers.get(path)) else {} for path in self._optimiser_paths
        ]
        absent = [self._absent(path, key) for path in self._optimiser_paths]
        # A group that has not been stepped yet has no state on any rank.
        groups = {group for flats in held for group in flats}
        for name, runs in layout.runs.items():
            if key == WEIGHTS or (runs and runs[0].group in groups):
                parts = ((run, held[run.rank].get(run.group, absent[run.rank])) for run in runs)
                shown = name if key == WEIGHTS else f"optimizer.state.{name}.{key}"
                yield restored(shown, self._shapes[name], parts, self._file)

    def _untrained(self) -> Iterator[Entry]:
        """Buffers and frozen parameters, in the type that they were saved in."""
        module = self._model.file.under("module.")
        buffers = {name for name in sequence(self._model.state.get("buffer_names")) if isinstance(name, str)}
        for name, entry in module.items():
            # In stage 3 an empty tensor stands for each parameter.
            if name not in self._shapes and (name in buffers or not self._is_stage_3):
                yield entry._replace(name=name)
        for name, shape in self._model.frozen.items():
            stored = f"frozen_param_fragments.{name}"
            if not self._is_stage_3:
                yield self._fragment(self._model_paths[0], stored)._replace(name=name)
                continue
            runs = zero_layout.equal_parts(shape, self._ranks)
            parts = ((run, self._fragment(self._model_paths[run.rank], stored)) for run in runs)
            yield restored(name, shape, parts, self._file)

    def _fragment(self, path: str, name: str) -> Entry:
        entry = self._models[path].file.entries.get(name) if path in self._models else None
        return entry or self._absent(path, name)

    def _left_out(self, weights: Mapping[str, Entry]) -> Iterator[Finding]:
        # Only rank 0 knows which names are shared.
        if self._model_paths[0] in self._models:
            module = self._model.file.under("module.")
            if names := [name for name, entry in module.items() if name not in weights and not entry.numel]:
                yield UNSAVED_PARAMETER.found(f"No rank has the values of {words.some(names)}.", others=names)
        if keys := sorted({key for each in self._optimisers.values() for key in each.other_keys}):
            fact = f"The optimiser's {words.some(keys)} is not restored, because its layout is not known."
            yield UNJOINED.found(fact, severity="note", remedy="Open a rank's file to see it.")
