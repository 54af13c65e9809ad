"""Runs the Python statements on stdin as if the top-level modules named as arguments were not installed."""

import sys
from importlib.machinery import PathFinder

ABSENT = frozenset(sys.argv[1:])


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ABSENT else super().find_spec(name, path, target)


if __name__ == "__main__":
    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    exec(sys.stdin.read())
