"""What can be wrong with an adapter, whether it is checked or applied."""

from collections.abc import Iterable

from inspector.core import names, words
from inspector.core.findings import Rule

ADAPTER_CONFIG = Rule(
    "adapter-config",
    "error",
    "loading",
    "adapter_config.json is missing, or PEFT cannot use it. A warning if its alpha is missing or zero.",
    "The config says which modules are adapted, and how strongly.",
    "Restore the config that was saved with these weights.",
)
ADAPTER_RANK = Rule(
    "adapter-rank",
    "error",
    "loading",
    "A LoRA's two factors disagree on their rank, with each other or with the config.",
    "The loader refuses them.",
    "The files come from different runs, or were resized or saved in pieces. Save the adapter again.",
)
ADAPTER_TARGETS = Rule(
    "adapter-targets",
    "error",
    "loading",
    "PEFT would use none of an adapter's updates, by their names or its targets. A warning if it is only some.",
    "PEFT carries on, and the model answers as if it had not been trained.",
    "Check that the config belongs to these weights.",
)
ADAPTER_BASE = Rule(
    "adapter-base",
    "error",
    "loading",
    "An adapter's shapes do not fit the base that it names. A warning if only the number of tokens differs.",
    "PEFT refuses the adapter on that base.",
    "It was trained on another model. Correct base_model_name_or_path.",
)
ADAPTER_SCALE = Rule(
    "adapter-scale",
    "warning",
    "values",
    "What an adapter does to its base cannot be worked out exactly, as with PiSSA or with no alpha.",
    "The update that is compared may not be the real one.",
)
ADAPTER_TIED = Rule(
    "adapter-tied",
    "warning",
    "values",
    "An adapter updates an embedding or a head, and its base ties the two.",
    "PEFT's merge adds each update to both, so the merged model does not answer as the adapter does.",
    "Untie them before merging.",
)


def labels(modules: Iterable[str]) -> str:
    return words.some([series.label for series in names.series(names.natural_sorted(modules))], 2)
