"""The Hub's own cache. A public server never touches it: it would hand one visitor's gated files to the next."""

import json
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from huggingface_hub import constants

from inspector.core.atomic import atomic_write
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import OfflineError, OutputError, SourceError
from inspector.sources.address import HubAddress
from inspector.sources.base import ListedSource
from inspector.sources.local import LocalFile, list_folder


def pinned_address(address: HubAddress, commit: str) -> str:
    prefix = "" if address.kind == "model" else f"hf://{address.kind}s/"
    return f"{prefix}{address.repo}@{quote(commit, safe='')}" + (f"/{address.path}" if address.path else "")


def _repo_folder(address: HubAddress) -> Path:
    return Path(constants.HF_HUB_CACHE) / "--".join([f"{address.kind}s", *address.repo.split("/")])


def find(address: HubAddress, commit: str, path: str) -> Path | None:
    cached = _repo_folder(address) / "snapshots" / commit / path
    with suppress(OSError):
        return cached if cached.is_file() else None
    return None


def remember_revision(address: HubAddress, commit: str) -> None:
    """A download by commit leaves no record of the branch, without which nothing is found offline."""
    revision = address.revision or "main"
    if not commit.startswith(revision):
        with suppress(OutputError), atomic_write(_repo_folder(address) / "refs" / revision, force=True) as file:
            file.write(commit.encode())


class Snapshot(ListedSource):
    """The files of one commit that happen to be cached."""

    complete = False

    def __init__(self, address: HubAddress, folder: Path) -> None:
        super().__init__(list_folder(folder, "", deep=True))
        self.title, self.target, self.commit = address.repo, address.path, folder.name
        self.quant = address.quant
        self._address = address
        self._folder = folder

    def address(self, path: str) -> str:
        return pinned_address(replace(self._address, path=path), self._folder.name)

    def _open(self, path: str) -> ByteFile:
        if path not in self._sizes:
            raise OfflineError(f"You are offline, and {path} is not in the Hub's cache. Go online to read it.")
        return LocalFile(path, self._folder / path)


def open_snapshot(address: HubAddress) -> Snapshot | None:
    repo, revision = _repo_folder(address), address.revision or "main"
    with suppress(OSError, ValueError):
        revision = (repo / "refs" / revision).read_text().strip()
    with suppress(OSError):
        folders = [folder for folder in (repo / "snapshots").iterdir() if folder.name.startswith(revision)]
        if len(folders) == 1 and (folders[0] / address.path).exists():
            return Snapshot(address, folders[0])
    return None


def download(address: HubAddress, commit: str, path: str, endpoint: str, token: str | None, job: Job) -> Path:
    """Run `hf_hub_download` in a child process, the only way to end it within a second and keep its log quiet."""
    request = {
        "repo_id": address.repo,
        "repo_type": address.kind,
        "revision": commit,
        "filename": path,
        "endpoint": endpoint,
        "token": token or False,
        "cache_dir": str(constants.HF_HUB_CACHE),
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("hub_download.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(request) + "\n")
            child.stdin.flush()
            outcome = _follow(child.stdout, job)
        finally:
            child.terminate()
            try:
                child.wait(0.7)
            except subprocess.TimeoutExpired:
                child.kill()
    if "path" not in outcome:
        raise SourceError(
            f"The download of {path} failed ({outcome.get('error', 'it ended early')}). "
            "Check the network, and that HF_HOME is a folder with free space, then try again."
        )
    return Path(outcome["path"])


def _follow(output: IO[str], job: Job) -> dict[str, Any]:
    messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(ValueError):
            for line in output:
                if line.startswith("{"):
                    messages.put(json.loads(line))
        messages.put({})

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job.check()
        with suppress(queue.Empty):
            message = messages.get(timeout=0.1)
            if "bytes" not in message:
                return message
            job.count(message["bytes"])
