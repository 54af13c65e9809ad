"""What a conversion wrote, or would write."""

from dataclasses import dataclass
from pathlib import Path

from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.operations.check.result import Check
from inspector.operations.convert.leftovers import Left
from inspector.operations.convert.plan import Change


@dataclass(frozen=True)
class Written:
    name: str
    nbytes: int
    resumed: bool = False
    """An interrupted run had already finished it."""


@dataclass(frozen=True, repr=False)
class Conversion(Displayed):
    source: str
    output: Path
    changes: tuple[Change, ...]
    files: tuple[Written, ...]
    dry_run: bool
    check: Check | None = None
    """Of the output. None after a dry run."""
    comparison: str | None = None
    """The verdict of comparing the output with what was meant, unless that was skipped. One that differs raises."""
    left: tuple[Left, ...] = ()
    """What --fix found and did not mend."""
    advice: str | None = None
    """What to do with an output that holds only the small files that changed."""
    bytes_read: int = 0

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def passes(self) -> bool:
        """The command line would exit with 0."""
        return self.check is None or self.check.passes

    @property
    def summary(self) -> str:
        if not self.files:
            return "Nothing was written."
        what = f"{words.plural(len(self.files), 'file')} ({words.size(self.nbytes)}) to {self.output}"
        if self.dry_run:
            return f"Would write {what}. Nothing was written."
        resumed = sum(file.resumed for file in self.files)
        return f"Wrote {what}" + (f", of which an earlier run had finished {resumed:,}." if resumed else ".")

    def remarks(self) -> list[str]:
        left = [f"  {each.message} [{each.check}] {each.why}" for each in self.left]
        return [*([self.advice] if self.advice else []), *(["Not mended:", *left] if left else [])]

    def __repr__(self) -> str:
        lines = [self.summary, *(f"  {change.message}" for change in self.changes)]
        lines += self.remarks()
        if self.files and not self.dry_run:
            lines.append(f"Comparison: {self.comparison or 'skipped.'}")
        if self.check:
            lines.append(f"Check: {self.check.verdict}")
        return "\n".join(map(words.printable, lines))
