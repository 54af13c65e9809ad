"""Every package that is imported is declared, and the lists of requirements agree."""

import ast
import sys

import pytest

from tests.requirements import PROJECT, ROOT, by_name, pinned, providers

OURS = {"inspector", "tests", "benchmarks", "surface"}
# Each says in its docstring what its own environment needs.
RUN_APART = {"make_cases.py", "make_families.py", "make_rslora.py", "adapter_cases.py", "fuzz.py"}
RUN_APART |= {
    "make_losses.py",
    "make_megatron.py",
    "make_merges.py",
    "make_meta.py",
    "make_zero.py",
    "make_trainers.py",
    "make_transformers_ports.py",
    "make_subclass_cases.py",
    "quantisers.py",
    "merges.py",
    "exports.py",
    "graph_edits.py",
    "export_models.py",
}
PLAIN = by_name(PROJECT["dependencies"])
EXTRAS = by_name(line for lines in PROJECT["optional-dependencies"].values() for line in lines)
FULL, LIGHT, DEV = (pinned(f"requirements{kind}.txt") for kind in ("", "-light", "-dev"))
PROVIDERS = providers()


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "optional.require":
            yield ast.literal_eval(node.args[0])


@pytest.mark.parametrize(
    ("folder", "declared"),
    [("inspector", PLAIN | EXTRAS), ("tests", FULL | DEV), ("benchmarks", FULL | DEV)],
    ids=["inspector", "tests", "benchmarks"],
)
def test_what_is_imported_is_declared(folder, declared):
    paths = [path for path in (ROOT / folder).rglob("*.py") if folder == "inspector" or path.name not in RUN_APART]
    modules = {name.split(".")[0] for path in paths for name in imported(path)} - OURS - sys.stdlib_module_names
    assert "numpy" in modules
    assert {module for module in modules if not PROVIDERS.get(module, set()) & declared.keys()} == set()


def test_the_pins_are_the_declared_packages_within_their_ranges():
    assert FULL.keys() == PLAIN.keys()
    for name, requirement in (EXTRAS | PLAIN).items():
        (pin,) = (DEV | FULL)[name].specifier
        assert (pin.operator, pin.version in requirement.specifier) == ("==", True), name
    assert {name: each.extras for name, each in FULL.items()} == {name: each.extras for name, each in PLAIN.items()}


def test_the_light_list_is_the_full_one_without_torch_and_the_app():
    heavy = {"torch", "transformers", "gradio", "starlette", "anyio"}
    assert {name: pin for name, pin in FULL.items() if name not in heavy} == LIGHT
