"""A graph's matrices are seen as [out, in]. This turns those whose original is [in, out], as GPT-2's are."""

import re
from collections import defaultdict
from collections.abc import Iterable

from inspector.core import names
from inspector.operations.diff.graphs import places
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching import lookalikes
from inspector.operations.diff.operand import Operand

_LAYER = re.compile(r".*?\.\d+\.")


def orient(export: Export) -> None:
    """A square matrix cannot say which way it lies, so it follows the others of its layer."""
    matrices = [
        (number, original, used)
        for number, original, used in export.pairs()
        if places.is_oriented(used) and not places.is_oriented(original) and len(original.shape) == 2
    ]
    votes: dict[object, list[bool]] = defaultdict(list)
    for _, original, used in matrices:
        if original.shape != original.shape[::-1] and original.name.endswith("weight"):
            for circle in (names.series_of(original.name), *_circles(export, original, used)):
                votes[circle].append(original.shape == used.shape[::-1])
    for number, original, used in matrices:
        if not original.name.endswith(("weight", "kernel")):
            # A bare parameter lies whichever way its module likes.
            by_values = export.matches[number].how == lookalikes.HOW
            turn = not by_values and places.INPUTS_FIRST in used.transforms
            turn = turn if original.shape == original.shape[::-1] else original.shape == used.shape[::-1]
        elif original.name.endswith("kernel"):
            turn = True
        else:
            circles = (names.series_of(original.name), *_circles(export, original, used))
            turn = _most(next((votes[each] for each in circles if votes[each]), ()))
        if turn:
            export.put(number, original, used.transposed(None))


def _circles(export: Export, original: Operand, used: Operand) -> list[object]:
    """Whose example a matrix follows: its layer's, then that of those which the graph also uses just as they are."""
    circles: list[object] = _LAYER.findall(original.name)[:1]
    is_named = not any(use.anonymous for use in places.uses_of(export.graph, used))
    if is_named and places.INPUTS_FIRST in used.transforms:
        circles.append(("as it is", bool(circles)))
    return circles


def _most(votes: Iterable[bool]) -> bool:
    return sum(1 if vote else -1 for vote in votes) > 0
