"""Files from the browser, moved into a folder that only their visitor can name."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from gradio.utils import get_upload_folder

from inspector.errors import OutputError, UsageError
from inspector.web.visitor import Visitor


def receive(visitor: Visitor, paths: Sequence[str] | None) -> str:
    """Files that arrive together share a folder. Returns their source string."""
    arrived = [Path(path).resolve() for path in paths or ()]
    # The browser names these paths, so nothing but a fresh upload is taken.
    if not arrived or any(path.parent.parent != Path(get_upload_folder()).resolve() for path in arrived):
        raise UsageError("No upload arrived. Choose the files again.")
    batch = visitor.new_upload()
    try:
        batch.mkdir(parents=True)
        for path in arrived:
            shutil.move(path, batch / path.name)
    except OSError as error:
        shutil.rmtree(batch, ignore_errors=True)
        raise OutputError(f"The upload could not be stored: {error.strerror}. Try again.") from error
    return f"upload:{batch.name}" + (f"/{arrived[0].name}" if len(arrived) == 1 else "")
