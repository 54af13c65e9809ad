"""What the projections say of the whole, of each layer and of each pair."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from inspector.core import names
from inspector.core.findings import Finding, Rule
from inspector.operations.diff.result import Pair
from inspector.operations.diff.survival.estimate import Estimate, Term, estimate
from inspector.operations.diff.survival.result import Carried, LayerSurvival, Survival, figure, label

LOST = Rule(
    "fine-tune-lost",
    "error",
    "values",
    "B carries none of A's change from the base, or only part of it.",
    "It answers more like the base than like the fine-tune.",
)
REPEATED = Rule(
    "fine-tune-repeated",
    "error",
    "values",
    "B carries A's change from the base twice, or more than once.",
    "It is further from the base than the fine-tune is.",
)
ROUNDED_AWAY = Rule(
    "fine-tune-rounded-away",
    "warning",
    "values",
    "An update is so small that the base's float type cannot hold all of it. An error if next to none is left.",
    "The merge is done rightly, and still loses some of the fine-tune.",
    "Merge and save in float32, or keep the adapter apart.",
)
UNDECIDED = Rule(
    "fine-tune-undecided",
    "warning",
    "values",
    "How much of A's change B carries cannot be told.",
    "B may be the fine-tune, or the base.",
    gap="undecided",
)

_WORDING: dict[Carried, tuple[Rule, str, str]] = {
    "none": (LOST, "none of A's change", "The merge did nothing there, or B was made from the base."),
    "part": (
        LOST,
        "only part of A's change",
        "Check lora_alpha and the merge's scale, and that B is of the same step.",
    ),
    "opposite": (LOST, "the opposite of A's change", "It was subtracted, or the base and A are the wrong way round."),
    "twice": (REPEATED, "A's change twice", "It was merged into a merged model, or with twice the scale."),
    "more": (REPEATED, "more than A's change", "Check lora_alpha, use_rslora and the merge's scale."),
}
_AKIN: dict[Carried, tuple[Carried, ...]] = {"part": ("none",), "twice": ("more",), "more": ("twice",)}
"""What single tensors of a group may come to, where rounding has moved them."""
Group = list[int]


@dataclass(frozen=True)
class Judgement:
    pairs: list[Pair]
    survival: Survival
    findings: list[Finding]


def undecided(pairs: Sequence[Pair], reason: str, way_out: str) -> Judgement:
    finding = UNDECIDED.found(f"Whether the fine-tune survived is not known: {reason}.", remedy=way_out)
    return Judgement(list(pairs), Survival(None, None, "undecided"), [finding])


def judge(pairs: Sequence[Pair], terms: Mapping[int, Sequence[Term]]) -> Judgement:
    """`terms` are those of the pairs that A has changed, by their numbers. There is at least one."""
    return _Judge(pairs, terms).run()


def _layer_of(name: str) -> str:
    """`model.layers.3`, or the module's own name outside the layers."""
    parts = name.split(".")
    place = next((place for place, part in enumerate(parts) if part.isdecimal()), None)
    return name.removesuffix(".weight") if place is None else ".".join(parts[: place + 1])


class _Judge:
    def __init__(self, pairs: Sequence[Pair], terms: Mapping[int, Sequence[Term]]) -> None:
        self._pairs, self._terms = pairs, terms
        self._layers, self._roles = self._grouped(_layer_of), self._grouped(names.series_of)
        self._by_pair = {number: self._estimate([number], len(terms)) for number in terms}

    def _grouped(self, key: Callable[[str], str]) -> dict[str, Group]:
        groups = defaultdict(list)
        for number in sorted(self._terms):
            groups[key(self._pairs[number].a)].append(number)
        return groups

    def _estimate(self, group: Group, among: int = 1) -> Estimate:
        return estimate([term for number in group for term in self._terms[number]], among)

    def run(self) -> Judgement:
        whole = self._estimate(list(self._terms))
        layers = {name: self._estimate(group, len(self._layers)) for name, group in self._layers.items()}
        carried, findings = self._of_the_whole(whole)
        pairs = list(self._pairs)
        for number, each in self._by_pair.items():
            pairs[number] = replace(
                pairs[number], survival=each.share, survival_margin=each.margin, carried=each.carried
            )
        by_layer = tuple(
            LayerSurvival(name, len(self._layers[name]), each.share, each.margin, each.carried)
            for name, each in layers.items()
        )
        return Judgement(pairs, Survival(whole.share, whole.margin, carried, by_layer), findings)

    def _of_the_whole(self, whole: Estimate) -> tuple[Carried, list[Finding]]:
        if faults := list(self._faults(whole)):
            is_local = bool(faults[0][0])
            return "uneven" if is_local else whole.carried, [self._finding(*fault) for fault in faults]
        if whole.was_rounded_away:
            fact = f"Only {figure(whole.share, whole.margin)} of A's change outlasts rounding to the base's type."
            return whole.carried, [ROUNDED_AWAY.found(fact, severity="error" if whole.carried == "none" else None)]
        if doubt := self._doubt(whole):
            return "undecided", [doubt]
        if faint := [self._pairs[number].a for number, each in self._by_pair.items() if each.was_rounded_away]:
            fact = f"Rounding to the base's type has taken some of the small change in {label(faint)}."
            return whole.carried, [ROUNDED_AWAY.found(fact, severity="note")]
        return whole.carried, []

    def _faults(self, whole: Estimate) -> Iterator[tuple[str, Group, Estimate]]:
        """Each with the broadest place that it holds for throughout. The whole has no name."""
        if self._holds_throughout(list(self._terms), whole):
            yield "", list(self._terms), whole
            return
        left = set(self._terms)
        singles = {self._pairs[number].label: [number] for number in self._terms}
        for groups in (self._layers, self._roles, singles):
            wrong = defaultdict(list)
            for name, group in groups.items():
                if left.issuperset(group) and self._holds_throughout(group, each := self._estimate(group, len(groups))):
                    wrong[each.carried].append(name)
            for found in wrong.values():
                members = [number for name in found for number in groups[name]]
                left.difference_update(members)
                yield label(found), members, self._estimate(members)
        # Tensors that say nothing alone may do so together.
        if (unsure := [each for each in self._unsure() if each in left]) and self._estimate(unsure).is_fault:
            yield label([self._pairs[number].a for number in unsure]), unsure, self._estimate(unsure)
        elif whole.is_fault and len(left) == len(self._terms):
            yield "", list(self._terms), whole

    def _holds_throughout(self, group: Group, together: Estimate) -> bool:
        members = [self._by_pair[number] for number in group]
        alone = {"all" if each.was_rounded_away and each.carried == "part" else each.carried for each in members}
        return together.is_fault and alone <= {together.carried, "undecided", *_AKIN.get(together.carried, ())}

    def _unsure(self) -> Group:
        return [number for number, each in self._by_pair.items() if each.carried == "undecided"]

    def _finding(self, place: str, group: Group, found: Estimate) -> Finding:
        rule, how_much, causes = _WORDING.get(found.carried, _WORDING["part"])
        if found.carried in ("none", "part") and any(term.is_b_quantised for n in group for term in self._terms[n]):
            causes += " A merge into quantised weights also rounds an update away: merge first, then quantise."
        where = f" in {place}" if place else ""
        fact = f"B carries {how_much}{where}: survival {figure(found.share, found.margin)}."
        tensor, *others = dict.fromkeys(self._pairs[number].a for number in group)
        return rule.found(fact, tensor, remedy=causes, others=others)

    def _doubt(self, whole: Estimate) -> Finding | None:
        """One large change, as of an embedding, must not vouch for most of the model."""
        unsure = self._unsure()
        counts = {number: sum(term.sums.count * term.weight for term in each) for number, each in self._terms.items()}
        place, unclear = "", whole
        if whole.carried != "undecided":
            if 2 * sum(counts[number] for number in unsure) <= sum(counts.values()):
                return None
            place, unclear = f" in {label([self._pairs[number].a for number in unsure])}", self._estimate(unsure)
            if unclear.carried != "undecided":
                return None
        terms = [term for each in self._terms.values() for term in each]
        way_out = "Check a less quantised B, such as the file that this one was made from."
        if any(term.false_change for term in terms):
            way_out = "The rounding of a quantised A or base looks like a change. Give both unquantised."
        elif any(term.weight > 1 for term in terms):
            way_out = "Raise the budget, or check a less quantised B."
        fact = f"Rounding drowns A's change{place}: survival {figure(unclear.share, unclear.margin)}."
        return UNDECIDED.found(fact, remedy=way_out)
