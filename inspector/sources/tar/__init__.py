"""A tar archive, such as a `.nemo`, as a folder. What is here costs nothing to import."""

import re

INSIDE = "::"
"""Between an archive's address and a path in it."""
_SUFFIX = r"\.(?:nemo|tar|tgz|tar\.(?:gz|bz2|xz))"
_ARCHIVE = re.compile(rf"{_SUFFIX}$", re.IGNORECASE)
_MEMBER = re.compile(rf"(.+?{_SUFFIX}(?:\?.*?)?){INSIDE}(.*)", re.IGNORECASE)


def may_be_tar(path: str) -> bool:
    """By its name. Many a `.pth.tar` is a plain PyTorch file."""
    return bool(_ARCHIVE.search(path))


def split_address(text: str) -> tuple[str, str] | None:
    """The archive's address and the path in it, if `text` has both."""
    match = _MEMBER.fullmatch(text) if INSIDE in text else None
    return (match[1], match[2].strip("/")) if match else None
