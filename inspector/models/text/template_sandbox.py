"""Chat templates are programs from strangers, so they are rendered in a child process with limits."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from inspector.core.job import Job
from inspector.models.child_process import ChildOwner
from inspector.sources.cache import Cache

_SECONDS = 20
_ANSWERS_VERSION = 2
"""Raise this when template_renderer.py would answer differently, so that cached answers are dropped."""
_INHERITED = ("SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")

Request = tuple[str, Sequence[Mapping[str, Any]]]
"""A template, and the variables of each case to render it with."""


@dataclass(frozen=True)
class Rendering:
    text: str = ""
    failure: str | None = None


@dataclass(frozen=True)
class Trial:
    """Of one template. One that does not parse has no renderings.

    `literals` are the texts and numbers in it, also those in branches that no case reached.
    """

    syntax_error: str | None
    renderings: tuple[Rendering, ...]
    literals: tuple[str, ...] = ()


class TemplateSandbox(ChildOwner):
    def __init__(self, job: Job, cache: Cache | None = None) -> None:
        super().__init__()
        self._job, self._cache = job, cache

    def start(self) -> None:
        """Called ahead of `render`, it lets the child start up during other work."""
        if self._child:
            return
        specs = filter(None, map(find_spec, ("jinja2", "markupsafe")))
        folders = [str(Path(str(spec.origin)).parents[1]) for spec in specs]
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("template_renderer.py")), *folders]
        environment, pipe = {name: os.environ[name] for name in _INHERITED if name in os.environ}, subprocess.PIPE
        with suppress(OSError):
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)

    def render(self, requests: Sequence[Request]) -> list[Trial] | None:
        """None if the child gave no answer: it ran out of time, or died."""
        request = json.dumps(requests).encode()
        key = f"templates {_ANSWERS_VERSION} {hashlib.sha256(request).hexdigest()}"
        if not (answer := self._cache and self._cache.get(key)):
            if not (answer := self._exchange(request)):
                return None
            if self._cache:
                self._cache.put(key, answer)
        return [
            Trial(each["syntax_error"], tuple(Rendering(**case) for case in each["cases"]), tuple(each["literals"]))
            for each in json.loads(answer)
        ]

    def _exchange(self, request: bytes) -> bytes | None:
        self.start()
        if not (child := self._child):
            return None
        answers: list[bytes] = []
        talk = threading.Thread(target=lambda: answers.append(child.communicate(request)[0]), daemon=True)
        talk.start()
        deadline = time.monotonic() + _SECONDS
        try:
            while talk.is_alive() and time.monotonic() < deadline:
                self._job.check()
                talk.join(0.05)
        finally:
            child.kill()
            talk.join()
            self.close()
        return answers[0] if answers and child.returncode == 0 else None
