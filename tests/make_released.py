"""Writes tests/data/released by running the released version, which must be the one that Python imports.

git worktree add ../released 26df861
PYTHONPATH=../released HF_HOME=$(mktemp -d) python tests/make_released.py
"""

import ast
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import surface

import inspector
from tests.appserver import running_app

COMMIT = "26df861"
FOLDER = Path(__file__).parent / "data/released"
RELEASE = Path(inspector.__file__).parent.parent
# That version has no list of its codes, and passes these to `Finding` through a variable.
INDIRECT_CODES = (
    "missing-scale",
    "quantisation",
    "unreadable-file",
    "transposed",
    "permuted",
    "scaled",
    "offset",
    "shape",
)


def finding_codes():
    trees = [ast.parse(path.read_text()) for path in (RELEASE / "inspector").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assert set(INDIRECT_CODES) <= {node.value for node in nodes if isinstance(node, ast.Constant)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"]
    direct = [call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)]
    unpaired = [
        finding.check for finding in inspector.diff(surface.QUANTISED, surface.GGUF, rename={"o_": "x_"}).findings
    ]
    return [*direct, *INDIRECT_CODES, *unpaired]


def page_parameters():
    from inspector.web.compare_tab import FIELDS

    return [*FIELDS, *re.findall(r"[?&](\w+)=", (RELEASE / "docs/app.md").read_text())]


def write_files():
    commands = [("trace", "record", surface.LLAMA, "--tokens", surface.TOKENS, "-o", FOLDER / "trace")]
    for suffix in ("pt", "safetensors", "npy"):
        commands.append(("export", surface.LLAMA, surface.NORM, "--slice", "2:90", "-o", FOLDER / f"slice.{suffix}"))
    for suffix in ("pt", "safetensors"):
        commands.append(("export", surface.LLAMA, "*norm.weight", "-o", FOLDER / f"norms.{suffix}"))
    for arguments in commands:
        assert surface.command(*arguments)[0] == 0
    surface.write_reports(FOLDER)
    for stem in ("report", "scan", "diff"):
        for path in FOLDER.glob(f"{stem}.*"):
            path.write_bytes(path.read_bytes().replace(f"{surface.CONVERSION.parent}/".encode(), b""))


def main(scratch):
    head = subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"], text=True)
    if not head.startswith(COMMIT):
        sys.exit(f"{RELEASE} is not at {COMMIT}. Put a checkout of that commit on PYTHONPATH.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    write_files()
    with running_app(scratch) as app:
        facts = {
            "python": surface.python_names(),
            "results": surface.result_fields(),
            "cli": surface.verbs_and_flags(),
            "json": surface.json_fields(scratch),
            "api": surface.api(app.url),
            "codes": finding_codes(),
            "page": page_parameters(),
        }
        contract = {part: sorted(set(found)) for part, found in facts.items()}
    (FOLDER / "contract.json").write_text(json.dumps(contract, indent=0) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
