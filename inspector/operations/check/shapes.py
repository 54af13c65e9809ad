"""Shapes that seem to contradict the config, where no loader can be asked."""

from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding
from inspector.models import anatomy, families
from inspector.operations.check.misfits import CONFIG_MISMATCH
from inspector.operations.check.subject import Subject


def against_config(subject: Subject) -> Iterator[Finding]:
    config = subject.text_settings
    if not (hidden := anatomy.number(config, "hidden_size")):
        return
    sizes = {key: anatomy.number(config, key) for key in config}
    sizes["embedding"] = None if {"embedding_size", "word_embed_proj_dim"} & config.keys() else hidden
    if heads := sizes.get("num_attention_heads"):
        width = sizes.get("head_dim") or hidden // heads
        sizes |= {"queries": heads * width, "keys": (sizes.get("num_key_value_heads") or heads) * width}
    family = families.of(config.get("model_type"))
    for name, info in subject.tensors.items():
        axes = role.axes if name.endswith(".weight") and (role := family.role_of(name)) else ()
        if anatomy.is_embedding(name) or anatomy.is_head(name):
            axes = ("vocab_size", "embedding")
        if not axes or not info.numel or name in subject.undecoded or not anatomy.is_float(info):
            continue
        expected = [sizes.get(axis) or length for axis, length in zip(axes, (*info.shape, 0, 0), strict=False)]
        if list(info.shape) != expected:
            message = f"{name} has shape {words.shape(info.shape)}, but the config implies {words.shape(expected)}."
            yield CONFIG_MISMATCH.found(
                message, name, severity="warning", remedy="Check that the config belongs to these weights."
            )
