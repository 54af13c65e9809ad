"""The words and figures that the terminal and the browser both show."""

import re
import shlex

from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import words
from inspector.core.job import Progress
from inspector.core.manifest import Shape
from inspector.operations.export.writers import file_name
from inspector.operations.info.headline import Headline
from inspector.quant.usage import CodeUsage
from inspector.stats.result import Stats


def headline_parts(line: Headline) -> list[str]:
    parts = [
        line.architecture,
        None if line.parameters is None else f"{words.magnitude(line.parameters)} parameters",
        " + ".join(line.dtypes),
        words.plural(line.tensors, "tensor") + (f" in {line.files:,} files" if line.files > 1 else ""),
        line.commit and f"@{line.commit[:7]}",
    ]
    return [part for part in parts if part]


def stat_rows(stats: Stats) -> list[tuple[str, str]]:
    return [
        ("min", words.number(stats.min)),
        ("max", words.number(stats.max)),
        ("mean", words.number(stats.mean)),
        ("std", words.number(stats.std)),
        ("L2 norm", words.number(stats.l2)),
        ("unique", "not counted" if stats.unique is None else f"{stats.unique:,}"),
        ("zeros", f"{stats.zeros:,}" + (f" ({words.percent(stats.sparsity)})" if stats.zeros else "")),
        ("NaN", f"{stats.nan:,}"),
        ("Inf", f"{stats.inf:,}"),
    ]


def percentile_rows(stats: Stats) -> list[tuple[str, str]]:
    rough = "percentiles" in stats.approximate
    return [
        (f"p{percent}", f"≈ {words.number(value, 3)}" if rough else words.number(value))
        for percent, value in stats.percentiles.items()
    ]


def located(stats: Stats) -> list[tuple[str, int, tuple[Shape, ...]]]:
    """For NaN and Inf, where there are any: how many, and the first indices."""
    kinds = (("NaN", stats.nan, stats.nan_at), ("Inf", stats.inf, stats.inf_at))
    return [kind for kind in kinds if kind[1]]


def bits(info: TensorInfo) -> str:
    return f"{8 * info.nbytes / max(info.numel, 1):.3g} bits a weight"


def usage_rows(usage: CodeUsage) -> list[tuple[str, str]]:
    low, high = words.number(usage.scale_min, 4), words.number(usage.scale_max, 4)
    rows = [("scales", low if low == high else f"{low} to {high}")]
    if usage.codes:
        used = sum(count > 0 for _, count in usage.codes)
        rows += [("codes used", f"{used} of {len(usage.codes)}"), ("saturated", words.percent(usage.saturated))]
    return [*rows, ("flushed to zero", words.percent(usage.flushed))]


def tensor_line(tensor: Tensor) -> str:
    parts = [words.shape(tensor.shape), tensor.dtype, words.plural(tensor.count, "value"), words.size(tensor.nbytes)]
    if tensor.info.scheme:
        parts[1] = f"real values of {tensor.info.scheme}"
    elif tensor.dtype != tensor.full.dtype.name:
        parts[1] += f", {bits(tensor.info)}"
    if tensor.selection:
        parts[0] += f" of {words.shape(tensor.info.shape)}"
    if tensor.full.dtype.kind == "complex":
        parts.append("statistics by magnitude")
    return " · ".join([*parts, tensor.file])


def progress_line(progress: Progress) -> str:
    if not progress.done:
        return ""
    amount = words.size(progress.done)
    if progress.total:
        amount = f"{words.size(min(progress.done, progress.total))} of {words.size(progress.total)}"
    left = [] if progress.seconds_left is None else [f"{words.duration(progress.seconds_left)} left"]
    return " · ".join([amount, f"{words.size(progress.speed)}/s", *left])


def python_snippet(source: str, tensor: Tensor, raw: bool) -> str:
    part = f"[{tensor.selection}]" if tensor.selection else ""
    return (
        f"import inspector\n\nmodel = inspector.open({_as_files([source])[0]!r}{', raw=True' if raw else ''})\n"
        f"tensor = model[{tensor.name!r}]{part}\nprint(tensor.stats())\nvalues = tensor.torch()"
    )


def command(verb: str, arguments: list[str], options: list[str]) -> str:
    """A command that is safe to paste, whatever the names in it hold."""
    program, arguments = ["weight-inspector", *verb.split()], _as_files(arguments)
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join([*program, *options, "--", *arguments])
    return shlex.join([*program, *arguments, *options])


def _as_files(arguments: list[str]) -> list[str]:
    """An upload is a file or a folder on the visitor's own machine."""
    files = [re.sub(r"^upload:\d+/?$", "./folder", each) for each in arguments]
    files = [re.sub(r"^upload:\d+/", "./", each) for each in files]
    if len(files) > 1 and files[0] == files[1] and arguments[0] != arguments[1]:
        files[:2] = (f"{side}/{files[0].removeprefix('./')}" for side in "ab")
    return files


def job_command(verb: str, arguments: list[object], budget: object = None, *options: str) -> str:
    """How to do a server's job on one's own machine."""
    given = [str(argument) for argument in arguments if argument]
    return command(verb, given, [*([f"--budget={budget}"] if budget else []), *options])


def view(part: object, raw: bool) -> list[str]:
    """The options that choose a slice, and values as stored."""
    return [*([f"--slice={part}"] if part else []), *(["--raw"] if raw else [])]


def shell_snippet(source: str, tensor: Tensor, raw: bool) -> str:
    options, output = view(tensor.selection, raw), ["-o", file_name(tensor.name, suffix=".pt")]
    lines = command("show", [source, tensor.name], options), command("export", [source, tensor.name], options + output)
    return "\n".join(map(words.printable, lines))
