"""A model that needs a newer transformers often loads in an older one, and computes something else."""

import re


def _numbers(version: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", str(version))[:3]]


def outdated(declared: object, installed: object) -> str:
    """A warning, or nothing."""
    if not declared or not installed or _numbers(installed) >= _numbers(declared):
        return ""
    return (
        f"The model's config comes from transformers {declared}, but {installed} is older. "
        "Upgrade it, and record again."
    )
