"""The known families. What one of them calls a tensor is also recognised in models that have no record."""

from fnmatch import fnmatchcase

from inspector.models.families import gpt2, llama_like
from inspector.models.family import Family

# The first that fits is taken.
FAMILIES = (gpt2.FAMILY, *llama_like.FAMILIES)


def of(model_type: object) -> Family:
    """By transformers' name for it, or by GGUF's. An empty record if there is none."""
    name = str(model_type)
    for family in FAMILIES:
        if name == family.gguf or any(fnmatchcase(name, pattern) for pattern in family.model_types):
            return family
    return Family()
