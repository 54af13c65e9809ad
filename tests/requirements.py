"""What the project declares, and which installed packages that stands for."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def by_name(lines):
    return {canonicalize_name(each.name): each for each in map(Requirement, lines)}


def pinned(file):
    return by_name(line for line in (ROOT / file).read_text().splitlines() if line[:1].isalpha())


def with_dependencies(requirements):
    """The names of all that pip installs for them."""
    seen, waiting = set(), list(requirements)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def providers():
    """For each top-level module, the installed packages that provide it."""
    return {module: set(map(canonicalize_name, names)) for module, names in metadata.packages_distributions().items()}
