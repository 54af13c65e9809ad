"""transformers, asked in a child process what it would load, and what it makes of a config or a tokenizer."""

import hashlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.models.child_process import ChildOwner
from inspector.models.fit import Fit, Refusal, Undecided
from inspector.sources.cache import Cache

_SECONDS = 120
_ANSWERS_VERSION = 4
"""Raise this when meta_loader.py would answer differently, so that cached answers are dropped."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "HF_DEACTIVATE_ASYNC_LOAD": "1", "TQDM_DISABLE": "1"}


def installed_version() -> str | None:
    from importlib.metadata import version

    return version("transformers") if find_spec("transformers") and find_spec("torch") else None


class Transformers(ChildOwner):
    """Starts its child for the first answer that is not cached, and keeps it for the next until it is closed."""

    def ask(
        self, config: Mapping[str, Any], shapes: Mapping[str, Shape], base_only: bool, cache: Cache, job: Job
    ) -> Fit | Refusal | Undecided:
        """With `base_only`, the model is the one without a head, whatever class the config names."""
        question = {"config": config, "shapes": shapes, "base_only": base_only}
        answer = self.consult(question, "whether it would load", cache, job)
        return _fit(answer) if isinstance(answer, dict) else answer

    def settings(self, config: Mapping[str, Any], cache: Cache, job: Job) -> dict[str, Any] | Refusal | Undecided:
        """The config with its defaults and newest spellings, and without the keys that its model never reads."""
        return self.consult({"settings_of": config}, "for its defaults", cache, job)

    def kept_in_float32(
        self, config: Mapping[str, Any], names: Sequence[str], dtype: str, cache: Cache, job: Job
    ) -> list[str] | None:
        """Those of the stored `names` that stay float32 in a model loaded as `dtype`. None if it cannot tell."""
        question = {"float32_of": config, "names": names, "dtype": dtype}
        answer = self.consult(question, "what it keeps in float32", cache, job)
        return answer["names"] if isinstance(answer, dict) else None

    def tokenize(
        self, files: Mapping[str, str], texts: Sequence[str], cache: Cache, job: Job
    ) -> dict[str, Any] | Refusal | Undecided:
        """`files` are in base64. Under `loaded` are the tokens of each text, and then each text decoded again.

        `filed` has the same by tokenizer.json alone.
        """
        return self.consult({"tokenizer": files, "texts": texts}, "how it splits text", cache, job)

    def consult(
        self, question: Mapping[str, Any], about: str, cache: Cache, job: Job
    ) -> dict[str, Any] | Refusal | Undecided:
        """Every question goes through here."""
        if not (version := installed_version()):
            return Undecided("transformers is not installed; `pip install .` in the project's folder brings it")
        request = json.dumps(question, sort_keys=True)
        key = f"transformers {version} {_ANSWERS_VERSION} {hashlib.sha256(request.encode()).hexdigest()}"
        if not (line := cache.get(key)):
            with job.phase(f"Asking transformers {version} {about}"):
                line = self._exchange(request, job).encode()
        outcome = json.loads(line or json.dumps({"unknown": f"it took over {_SECONDS} s or too much memory"}))
        if "unknown" in outcome:
            return Undecided(f"transformers {version} cannot tell: {outcome['unknown']}")
        cache.put(key, line)
        return Refusal(outcome["refusal"]) if "refusal" in outcome else dict(outcome["answer"])

    def _exchange(self, request: str, job: Job) -> str:
        """The child's answer, or nothing if it dies or takes too long."""
        child = self._child = self._child or _start()
        answers: queue.SimpleQueue[str] = queue.SimpleQueue()

        def talk() -> None:
            assert child.stdin and child.stdout
            try:
                print(request, file=child.stdin, flush=True)
                answers.put(child.stdout.readline())
            except (OSError, ValueError):
                answers.put("")

        threading.Thread(target=talk, daemon=True).start()
        answer, deadline = None, time.monotonic() + _SECONDS
        try:
            while answer is None and time.monotonic() < deadline:
                job.check()
                with suppress(queue.Empty):
                    answer = answers.get(timeout=0.1)
        finally:
            if not answer:
                self.close()
        return answer or ""


def _start() -> subprocess.Popen[str]:
    environment = {name: value for name, value in os.environ.items() if "TOKEN" not in name and "SECRET" not in name}
    command, pipe = [sys.executable, "-P", str(Path(__file__).with_name("meta_loader.py"))], subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=environment | _OFFLINE
    )


def _fit(answer: dict[str, Any]) -> Fit:
    return Fit(
        answer["model"],
        answer["wanted"],
        {name: tuple(shape) for name, shape in answer["missing"].items()},
        tuple(answer["unexpected"]),
        {name: (tuple(stored), tuple(expected)) for name, (stored, expected) in answer["mismatched"].items()},
        tuple(answer["unconvertible"]),
        tuple((first, second) for first, second in answer["tied"]),
        answer["stored_as"],
    )
