"""What an adapter's config decides while it is merged, and what PEFT would ignore or refuse."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inspector.checkpoint.tensor import Tensor
from inspector.core import names, words
from inspector.core.findings import Finding, Severity
from inspector.core.manifest import Shape
from inspector.models import anatomy, patterns
from inspector.models.adapting import adapter_rules as rules
from inspector.models.adapting import adapters, lora_config
from inspector.models.adapting.adapter_names import Target
from inspector.models.adapting.adapter_rules import labels
from inspector.models.adapting.adapter_strength import Strengths
from inspector.models.fit import Refusal, Undecided

_WITH_A_HEAD = re.compile("For[A-Z]|Head")


class Notes:
    def __init__(self, config: Mapping[str, Any], base: str) -> None:
        self._config, self._base, self._is_peft = config, base, "peft_type" in config
        self._found: list[Finding] = []
        self._exact: set[str] = set()
        self._mended: dict[str, str] = {}
        self._misspelt: list[str] = []
        self._without_alpha: list[str] = []
        self._odd_magnitudes: list[str] = []
        self._doubt = lora_config.not_reproduced(config)
        self.tied: set[str] = set()

    @property
    def is_exact(self) -> bool:
        # PEFT makes up the magnitudes that a DoRA lacks.
        return not (self._doubt or self._without_alpha or (self._odd_magnitudes and self._config.get("use_dora")))

    def usable(self, strengths: Strengths | Refusal | Undecided) -> Strengths:
        if isinstance(strengths, Strengths):
            return strengths
        self._unusable(strengths)
        return Strengths({})

    def _unusable(self, answer: Refusal | Undecided) -> None:
        if isinstance(answer, Refusal):
            self._found.append(rules.ADAPTER_CONFIG.found(f"PEFT cannot use adapter_config.json: {answer.cause}."))
        self._doubt = self._doubt or (answer.reason if isinstance(answer, Undecided) else "its config is unusable")

    def untargeted(self, downs: Mapping[str, Tensor]) -> set[str]:
        """Of the modules with these down factors, those that PEFT would leave alone."""
        if not self._is_peft or self._doubt:
            return set()
        bare = {module.removeprefix(adapters.PEFT_PREFIX): module for module in downs}
        ranks = lora_config.ranks(self._config, list(bare))
        if not isinstance(ranks, dict):
            self._unusable(ranks)
            return set()
        for module, rank in ranks.items() if "r" in self._config else ():
            if (down := downs[bare[module]]).ndim > 1 and down.shape[0] != rank:
                fact = f"{module} has rank {down.shape[0]}, but the config says {rank}."
                self._found.append(rules.ADAPTER_RANK.found(fact, down.name))
        # PEFT adds a tied head to the targets itself.
        ties = self._config.get("ensure_weight_tying")
        ignored = {each for each in bare.keys() - ranks.keys() if not (ties and anatomy.is_head(f"{each}.weight"))}
        if ignored:
            fact = f"PEFT ignores {labels(ignored)}, which the config does not target, so that is not applied."
            self._found.append(rules.ADAPTER_TARGETS.found(fact, severity="warning" if ranks else None))
        return {bare[each] for each in ignored}

    def spelling(self, module: str, factors: Sequence[str], has_alpha: bool) -> None:
        is_pefts = all(map(adapters.PEFT_FACTOR.fullmatch, factors))
        if self._config.get("peft_type") == "LORA" and not (is_pefts and module.startswith(adapters.PEFT_PREFIX)):
            self._misspelt.append(factors[0])
        # Other makers' files stand alone, and mean a factor of 1 by having no alpha.
        if not has_alpha and module.startswith(adapters.PEFT_PREFIX):
            self._without_alpha.append(module)

    def matched(self, name: str, target: Target) -> None:
        if target.mended:
            self._mended[name] = target.name
        else:
            self._exact.add(name)

    def may_add(self, name: str) -> bool:
        """A head that the base lacks is made when it is loaded for the task."""
        return not names.counters(name) and self._is_peft and not self._doubt

    def misshapen(self, module: str, stored: Sequence[Shape], wanted: Shape) -> None:
        shapes = words.listed([words.shape(each) for each in stored])
        fact = f"{module} has {shapes} in the adapter, which does not fit {words.shape(wanted)} in {self._base}."
        remedy = "The adapter was trained on another model, or on one with added tokens."
        self._found.append(rules.ADAPTER_BASE.found(fact, module, remedy=remedy))

    def takes_magnitude(self, module: str, is_stored: bool) -> bool:
        wanted = bool(self._config.get("use_dora")) if self._is_peft else is_stored
        if wanted != is_stored:
            self._odd_magnitudes.append(module)
        return wanted

    def is_feedforward(self, module: str) -> bool:
        listed = self._config.get("feedforward_modules")
        if isinstance(listed, str):
            matched = patterns.matches([listed], [module])
            return isinstance(matched, dict) and bool(matched[listed])
        return isinstance(listed, list) and module.endswith(tuple(map(str, listed)))

    def token_indices(self, module: str) -> tuple[int, ...]:
        listed = self._config.get("trainable_token_indices") or self._config.get("token_indices")
        if isinstance(listed, dict):
            listed = next((each for ending, each in listed.items() if module.endswith(ending)), None)
        is_sound = isinstance(listed, list) and all(type(each) is int and each >= 0 for each in listed)
        return tuple(listed or ()) if is_sound else ()

    def findings(self) -> Iterator[Finding]:
        yield from self._found
        yield from self._of_names() if self._is_peft else ()
        if self._doubt:
            yield rules.ADAPTER_SCALE.found(f"The adapter's effect is not known exactly: {self._doubt}.")
        elif self._without_alpha:
            fact = "No adapter_config.json gives the adapter's lora_alpha, so its update is taken as plain B·A."
            yield rules.ADAPTER_SCALE.found(fact, remedy="Put the config beside the weights.")
        elif self._config.get("peft_type") == "LORA" and "lora_alpha" not in self._config:
            fact = f"lora_alpha is missing, so PEFT takes {lora_config.DEFAULT_ALPHA}."
            yield rules.ADAPTER_CONFIG.found(fact, severity="warning")
        if self._odd_magnitudes:
            fact = f"use_dora and the stored magnitudes disagree for {labels(self._odd_magnitudes)}; none is applied."
            yield rules.ADAPTER_CONFIG.found(fact, severity="warning")
        if self.tied:
            fact = (
                f"The adapter updates {labels(self.tied)}, and the base ties its head to its embedding. PEFT's merge "
                "adds each update to both, as is done here, so a merged model answers differently from the adapter."
            )
            yield rules.ADAPTER_TIED.found(fact)

    def _of_names(self) -> Iterator[Finding]:
        if self._misspelt:
            fact = (
                f"PEFT would ignore {labels(self._misspelt)}: it looks for {adapters.PEFT_PREFIX}MODULE.lora_A.weight. "
                "The update is applied here as it was meant."
            )
            yield rules.ADAPTER_TARGETS.found(
                fact, remedy="Save it with the PEFT model's save_pretrained, or rename it."
            )
        if self._mended:
            name = names.natural_sorted(self._mended)[0]
            stored, share = self._mended[name], "not all" if self._exact else "none"
            fact = (
                f"PEFT would load {share} of the adapter onto {self._base}: its names say {name} where the base has "
                f"{stored}. The update is applied here as it was meant."
            )
            remedy = "The model was wrapped or of another class in training. Load that class, or rename the tensors."
            yield rules.ADAPTER_TARGETS.found(fact, severity=self._of_mending(name, stored), remedy=remedy)

    def _of_mending(self, name: str, stored: str) -> Severity:
        """An adapter of the model without its head loads onto that class, and its config may say so."""
        if stored.partition(".")[2] != name:
            return "error"
        if self._config.get("task_type") == "FEATURE_EXTRACTION":
            return "note"
        mapping = self._config.get("auto_mapping")
        kind = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return "warning" if kind and not _WITH_A_HEAD.search(str(kind)) else "error"
