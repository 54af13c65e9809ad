"""Files from the browser: admitted before they are sent, then moved into a folder that only their visitor can name."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from inspector.errors import OutputError, QuotaError, UsageError
from inspector.web.page import Page, Step, notice
from inspector.web.runner import Updates, explained
from inspector.web.visitor import Visitor


def upload_button(
    page: Page,
    name: str,
    label: str,
    received: Callable[[Visitor, str], Step | Iterator[Step]],
    command: Callable[[Visitor, str], str],
    where: Callable[[], gr.HTML],
) -> None:
    """`received` gets the upload's source string. For one past a limit, the `command` for that source shows `where`."""
    button = gr.UploadButton(label, file_count="multiple", size="md", scale=0, min_width=100, elem_id=name)

    def admit(visitor: Visitor, offer: Any) -> Updates:
        nbytes, file = offer
        try:
            page.visitors.files.make_room(int(nbytes), "upload")
        except QuotaError as error:
            return {where(): notice(explained(error, page.settings.at_home(command(visitor, f"upload:0/{file}"))))}
        return page.effect(upload=True)

    page.actions[name] = admit
    page.on([button.upload], lambda visitor, paths: received(visitor, _receive(visitor, paths)), [button])


def _receive(visitor: Visitor, paths: Sequence[str] | None) -> str:
    """Files that arrive together share a folder. Returns their source string."""
    # The browser names these paths, so nothing but a fresh upload is taken.
    if not paths or not all(visitor.server.files.is_fresh_upload(str(path)) for path in paths):
        raise UsageError("No upload arrived. Choose the files again.")
    arrived = [Path(path).resolve() for path in paths]
    if twice := [name for name, count in Counter(path.name for path in arrived).items() if count > 1]:
        raise UsageError(f"Several files are named {twice[0]}. Rename them, or upload them one at a time.")
    batch = visitor.new_upload()
    try:
        batch.mkdir(parents=True)
        for path in arrived:
            shutil.move(path, batch / path.name)
    except OSError as error:
        shutil.rmtree(batch, ignore_errors=True)
        raise OutputError(f"The upload could not be stored: {error.strerror}. Try again.") from error
    return f"upload:{batch.name}" + (f"/{arrived[0].name}" if len(arrived) == 1 else "")
