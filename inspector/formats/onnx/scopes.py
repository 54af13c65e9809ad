"""Which module a node was traced in, as torch's two exporters record it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from inspector.formats.onnx.tensors import text

_DYNAMO_KEY = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"'([^']*)'")
_LONGEST = 4000


def module_of(node: Any) -> str:
    for item in node.metadata_props:
        if item.key == _DYNAMO_KEY:
            # Each enclosing module's full name, then the operation's.
            return "".join(_QUOTED.findall(text(item.value)[-_LONGEST:].partition("[")[2])[-2:-1])
    steps = [step for step in text(node.name)[:_LONGEST].split("/")[:-1] if step]
    # TorchScript repeats a container's name in its items': /layer1/layer1.0/conv.
    kept = [step for step, then in zip(steps, [*steps[1:], ""], strict=False) if not then.startswith(f"{step}.")]
    return ".".join(kept)


def aligner(examples: Iterable[tuple[str, str]]) -> Callable[[str], str]:
    """From a traced module to its name among the parameters, learnt from pairs of the two.

    They start differently where a wrapper calls an inner module directly.
    """
    votes: Counter[tuple[str, str]] = Counter()
    for traced, named in examples:
        first, second = traced.split("."), named.split(".")
        if first[-1] == second[-1]:
            while first and second and first[-1] == second[-1]:
                del first[-1], second[-1]
            if not any(part.isdecimal() for part in first[-1:] + second[-1:]):
                votes["".join(f"{part}." for part in first), "".join(f"{part}." for part in second)] += 1
    (old, new), count = votes.most_common(1)[0] if votes else (("", ""), 0)
    if 2 * count <= votes.total() or (old and new):
        old = new = ""
    return lambda module: new + module.removeprefix(old) if module and module.startswith(old) else module
