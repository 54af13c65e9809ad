"""Tokens, and the logits or embeddings that came of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.operations.diff.values.measure import ratio

TOKENS = Rule(
    "tokens",
    "error",
    "values",
    "Two runs were given different tokens. A note if a trace does not list them.",
    "Nothing after that can agree.",
)
OUTPUTS = Rule(
    "outputs",
    "error",
    "values",
    "The logits or embeddings of two runs differ in size, or by more than precision explains.",
    "The port does not compute what the original does.",
)
POOLING = Rule(
    "pooling",
    "note",
    "values",
    "Embeddings were pooled or normalised before they were compared.",
    "One side had done that already.",
)

TOP = 10
_SHIFT = 50


@dataclass(frozen=True)
class Outputs:
    """`nmse` is the mean squared error over A's variance; `kl` is KL(A ‖ B) in nats.

    `centred_nmse` leaves out a shift of all logits together, which changes no probability.
    """

    kind: str
    nmse: float
    max_abs: float
    cosine: float
    kl: float | None = None
    top_1: bool | None = None
    top_k: float | None = None
    centred_nmse: float | None = None

    @property
    def error(self) -> float:
        """Rounding shifts all logits some forty times more than it moves them apart, so a shift counts for less."""
        return self.nmse if self.centred_nmse is None else max(self.nmse / _SHIFT, self.centred_nmse)


def token_findings(a: Sequence[int], b: Sequence[int]) -> tuple[list[int], list[Finding]]:
    """The positions that differ, and what to say of them."""
    if a == b:
        return [], []
    positions = [place for place in range(max(len(a), len(b))) if a[place : place + 1] != b[place : place + 1]]
    message = f"The tokens differ: A has {len(a)}, B has {len(b)}, unlike at position {words.some(positions, 6)}."
    for name, longer, shorter in (("A", a, b), ("B", b, a)):
        if longer[1:] == shorter:
            message += f" Only {name} starts with token {longer[0]}, probably BOS: check add_bos_token on both sides."
            break
    else:
        message += " Fix the tokenizer first, or record with --tokens."
    return positions, [TOKENS.found(message)]


def _unit(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30))


def _aligned_embeddings(a: Array, b: Array, tokens: int) -> tuple[Array, Array, str]:
    """llama.cpp may pool over the tokens and normalise; the recording does neither."""
    short, long = sorted((a, b), key=len)
    how = []
    if len(short) < len(long) and len(long) == tokens * len(short):
        rows = long.reshape(tokens, -1)
        pooled = {"mean": rows.mean(axis=0), "first-token": rows[0], "last-token": rows[-1]}
        name = max(pooled, key=lambda key: float(_unit(pooled[key]) @ _unit(short)))
        a, b = (pooled[name], short) if long is a else (short, pooled[name])
        how, tokens = [f"{name} pooling"], 1
    count = tokens if tokens and len(a) == len(b) and len(a) % tokens == 0 else 1
    for rows_of in dict.fromkeys((count, 1)):
        if len(a) == len(b) and any(
            np.allclose(np.linalg.norm(each.reshape(rows_of, -1), axis=1), 1, atol=1e-3) for each in (a, b)
        ):
            a, b = (_unit(each.reshape(rows_of, -1)).reshape(-1) for each in (a, b))
            return a, b, " and ".join([*how, "L2 normalisation"])
    return a, b, " and ".join(how)


def compare(a: Array, b: Array, embeddings: bool, tokens: int) -> tuple[Outputs | None, list[Finding]]:
    kind, findings = "embeddings" if embeddings else "logits", []
    with np.errstate(all="ignore"):
        if embeddings:
            a, b, how = _aligned_embeddings(a, b, tokens)
            if how:
                findings.append(POOLING.found(f"The embeddings are compared after {how}."))
        if len(a) != len(b):
            message = (
                f"A has {len(a):,} {kind}, B has {len(b):,}. Check the vocabulary size, the pooling and the tokens."
            )
            return None, [OUTPUTS.found(message)]
        nmse = ratio(float(((a - b) ** 2).mean()), float(a.var())) ** 2 if np.isfinite(a - b).all() else np.nan
        of_logits = () if embeddings else (*_ranking(a, b), ratio(float((a - b).var()), float(a.var())) ** 2)
        return Outputs(kind, nmse, float(np.abs(a - b).max()), float(_unit(a) @ _unit(b)), *of_logits), findings


def difference(ends: Outputs, limit: float) -> str:
    apart = f" ({words.number(ends.centred_nmse, 3)} without their common shift)" if ends.centred_nmse else ""
    return (
        f"The {ends.kind} differ: their NMSE is {words.number(ends.nmse, 3)}{apart}, and precision explains up to "
        f"{words.number(limit, 2)}."
    )


def _ranking(a: Array, b: Array) -> tuple[float, bool, float]:
    log_a, log_b = (each - np.logaddexp.reduce(each) for each in (a, b))
    best_a, best_b = (np.argsort(-each, kind="stable")[:TOP] for each in (a, b))
    divergence = float((np.exp(log_a) * (log_a - log_b)).sum())
    return divergence, bool(best_a[0] == best_b[0]), len({*best_a} & {*best_b}) / len(best_a)
