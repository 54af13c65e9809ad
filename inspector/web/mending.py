"""The small files that mend the open model, as a download. Its weights never pass through the server for that."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from inspector.core.atomic import atomic_write
from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.check.result import tally
from inspector.operations.convert import mending, small_files
from inspector.operations.export import writers
from inspector.render import facts
from inspector.render.html import render
from inspector.web import exports
from inspector.web.page import BLANK, Page
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor


class MendedFiles:
    def __init__(self, page: Page) -> None:
        self._page = page
        self.offer = page.panel("mend-offer")
        self.saved = page.saved_panel("mend-saved")
        page.actions["mended-files"] = lambda visitor, _: self._download(visitor)

    def drawn(self, findings: Sequence[Finding]) -> Updates:
        mended = [each for each in findings if each.fix and each.mend and each.mend.is_small]
        return {self.offer: render("check", "mend_offer", mended) if mended else BLANK}

    def _download(self, visitor: Visitor) -> Task:
        opened = visitor.require_opened()

        def prepare(job: Job) -> exports.Export:
            source = opened.checkpoint.using(job).as_stored(False)
            mended = mending.of(source, visitor.server.gate.transformers(), with_values=False)
            if not (files := small_files.by_name(source, mended.files)):
                raise UsageError("No small file needs mending. Open the model again to see its findings.")
            name, content = _packed(source.title, files)
            left = tally(mended.findings)
            notes = [change.message for change in mended.changes]
            notes.append(
                f"With that, the check still finds {left}." if left else "With that, the check finds no fault."
            )

            def write(path: Path) -> Sequence[str]:
                with atomic_write(path) as file:
                    file.write(content)
                return notes

            return exports.Export(name, len(content), write)

        command = facts.job_command("convert", [opened.typed], None, "--fix", "-o", "fixed")
        return exports.task(self._page, visitor, prepare, self.saved, command)


def _packed(title: str, files: Mapping[str, bytes]) -> tuple[str, bytes]:
    """One file comes as itself, unless its name would be changed on the way."""
    (name, content), *others = files.items()
    if not others and writers.file_name(name, suffix="") == name:
        return name, content
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return writers.file_name(title, "mended", suffix=".zip"), buffer.getvalue()
