"""Which tensor of a base an adapter's name means, and whether PEFT would see it so."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.models import families, naming
from inspector.models.adapting import adapters
from inspector.models.authority import Transformers
from inspector.models.fit import Fit

_ALWAYS = ((r"\.block_sparse_moe\.", ".mlp."), (r"Norm\.gamma$", "Norm.weight"), (r"Norm\.beta$", "Norm.bias"))
_WITH_TOWERS = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.(model\.)?", "model.language_model."),
    (r"^(?=(vision_tower|vision_model|audio_tower|multi_modal_projector|visual)\.)", "model."),
    (r"(?<=vision_tower\.)vision_model\.", ""),
)
_BESIDE_VISUAL = ((r"^model\.(?!language_model\.|visual\.)", "model.language_model."),)
"""These three are what transformers renames on loading. PEFT takes either spelling."""
_TRUNKS = re.compile(r"(^|(?<=\.))((model|language_model|diffusion_model)\.)+")
_PIPELINE_PART = re.compile(r"^(unet|transformer|text_encoder(_\d)?)\.")


class Target(NamedTuple):
    """It was `mended` if PEFT would not find it under the adapter's name."""

    name: str
    mended: bool = False


def _loose(name: str) -> str:
    return _TRUNKS.sub("", naming.plain(name)).replace("vision_tower.vision_model.", "vision_tower.")


def flattened(name: str) -> str:
    """One spelling for all makers' names of a module. kohya writes underscores for dots."""
    if prefix := adapters.KOHYA.match(name):
        return name[prefix.end() :].replace(".", "_")
    return _PIPELINE_PART.sub("", _loose(name)).replace(".", "_")


class Targets:
    """The `stored` names of a base. `wanted` are the adapter's, without PEFT's prefix."""

    def __init__(self, base: Checkpoint, stored: Collection[str], wanted: Collection[str]) -> None:
        self._base, self._stored, self._wanted = base, stored, wanted
        self._config: Mapping[str, Any] = base.config
        renames = [*_ALWAYS]
        if self._config.keys() & {"text_config", "vision_config", "audio_config"}:
            renames += _WITH_TOWERS
            renames += _BESIDE_VISUAL if any("visual." in name for name in stored) else ()
        self._renames = [(re.compile(old), new) for old, new in renames]
        self._loaded = self._index(self._as_loaded)
        self._firsts = {name.partition(".")[0] for name in self._loaded}

    def _as_loaded(self, name: str) -> str:
        for old, new in self._renames:
            name = old.sub(new, name)
        return name

    def _index(self, key: Callable[[str], str]) -> dict[str, str]:
        """Without the keys that several names share."""
        keys = {name: key(name) for name in self._stored}
        counts = Counter(keys.values())
        return {each: name for name, each in keys.items() if counts[each] == 1}

    def exact(self, name: str) -> str | None:
        if name in self._stored:
            return name
        if found := self._loaded.get(name := self._as_loaded(name)):
            return found
        if name == "lm_head.weight" and "embed_out.weight" in self._stored:
            return "embed_out.weight"
        # A model stored without its head gains one prefix, such as `bert.`, when it is loaded with one.
        prefix, _, rest = name.partition(".")
        trunks = {"model", "transformer", str(self._config.get("model_type"))}
        is_wrapper = prefix != "model" and not naming.plain(f"{prefix}.")
        may_gain = not (is_wrapper or prefix in self._firsts or rest.partition(".")[0] in trunks)
        return self._loaded.get(rest) if may_gain else None

    def find(self, name: str) -> Target | None:
        if found := self.exact(name):
            return Target(found)
        if found := self._renamed_by_transformers.get(name):
            return Target(found)
        loose, flat, prefix, base_prefix = self._mends
        bare = _loose(name)
        found = loose.get(bare) or loose.get(bare.removeprefix(prefix)) or loose.get(base_prefix + bare)
        found = found or flat.get(flattened(name))
        return Target(found, mended=True) if found else None

    @cached_property
    def _mends(self) -> tuple[dict[str, str], dict[str, str], str, str]:
        loose, wanted = self._index(_loose), set(map(_loose, self._wanted))
        return (
            loose,
            self._index(flattened),
            naming.extra_prefix(wanted, loose)[1],
            naming.extra_prefix(loose, wanted)[1],
        )

    @cached_property
    def _renamed_by_transformers(self) -> Mapping[str, str]:
        """Asking takes seconds, so it is kept for a family that we do not know, whose layers the names above miss."""
        base, config, model_type = self._base, self._config, str(self._config.get("model_type"))
        is_unknown = "model_type" in config and model_type not in families.of(model_type).blueprints
        if not is_unknown or config.get("auto_map") or base.access.public or all(map(self.exact, self._wanted)):
            return {}
        shapes = {info.name: info.shape for info in base.listing().tensors}
        with Transformers() as transformers:
            answer = transformers.ask(config, shapes, False, base.files.cache, base.job)
        renamed = answer.stored_as if isinstance(answer, Fit) else {}
        return {loaded: stored for loaded, stored in renamed.items() if stored in self._stored}
