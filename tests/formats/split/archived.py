"""The fixtures that makers' libraries wrote, as folders to change at will."""

import tarfile
from functools import cache

from safetensors.torch import load

import inspector
from tests.helpers import DATA, write_all


@cache
def members(archive):
    with tarfile.open(DATA / f"{archive}.tar.xz") as opened:
        return {member.name: opened.extractfile(member).read() for member in opened if member.isfile()}


def files(archive, case):
    prefix = f"{case}/"
    return {name.removeprefix(prefix): data for name, data in members(archive).items() if name.startswith(prefix)}


def unpacked(archive, case, tmp_path):
    return write_all(tmp_path / case, files(archive, case))


def expected(archive, case):
    return load(members(archive)[f"{case}.safetensors"])


def only_finding(source):
    (finding,) = inspector.open(source).findings
    return finding
