"""Writes data/traces.tar.xz: a recording and llama.cpp's log of the families whose steps are laid out unusually.

Run it as a module on Linux, with `c++` and `llama-eval-callback` on PATH.
"""

import tarfile
import tempfile
from pathlib import Path

from benchmarks.conversions import traces
from benchmarks.conversions.architectures import give_tokens
from inspector.core.job import Job
from inspector.operations.trace import forward, log
from tests.models.conversions import Gguf, unpack
from tests.operations.test_trace_families import ARCHIVE, FAMILIES

PROMPT = "ab"
"""Four tokens, as many as there are heads, so that shapes do not tell the two axes apart."""


def main(scratch):
    cases = unpack(scratch / "cases")
    traces.build_flush(scratch)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for family in FAMILIES:
            model, folder = Gguf(cases / family / "gguf/model.gguf"), scratch / family
            give_tokens(model)
            output = traces.whole_log(scratch, "-m", model.write(scratch / "port.gguf"), "-p", PROMPT, "-c", 64)
            request = forward.Request(str(cases / family / "original"), folder, tokens=log.parse(output).tokens)
            forward.record(request, Job())
            (folder / "port.log").write_bytes(output.replace(bytes(scratch), b"."))
            archive.add(folder, family, filter=lambda member: member.replace(uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
