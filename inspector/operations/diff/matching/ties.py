"""A tensor that one side stores once, and the other twice."""

import re
from collections.abc import Sequence

import numpy as np

from inspector.models import anatomy
from inspector.operations.diff.graphs import places
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

_HEAD = re.compile(r"predictions\.decoder\.weight$|lm_head\.decoder\.weight$|vocab_projector\.weight$")
_COPY = 0.35


def stated(side: Side) -> bool | None:
    """Whether its config ties the head to the embedding. None if it does not say."""
    configs = (each for each in (side.config, side.config.get("text_config")) if isinstance(each, dict))
    return next((value for each in configs if isinstance(value := each.get("tie_word_embeddings"), bool)), None)


def pair(sides: Sequence[Side], matches: list[Match], only_copies: bool) -> None:
    """A head that is no copy of the embedding may yet have a partner under another name, so copies come first."""
    for number, (side, other) in enumerate((sides, sides[::-1])):
        if not side.left:
            continue
        partners = {(match.a, match.b)[number].name: (match.b, match.a)[number] for match in matches}
        twins = {name: group for group in side.checkpoint.files.shared_storage() for name in group}
        embedding, head = anatomy.embedding_and_head(other.checkpoint.names)
        table = other.all.get(embedding or "")
        for key, operand in list(side.left.items()):
            is_head = any(anatomy.is_head(name) or _HEAD.search(name) for name in (operand.name, key))
            # A loader that is told not to tie gives a missing head random values.
            is_missed = is_head and stated(other) is False and not other.format.holds_graph
            if places.is_optional(operand) or (is_missed and not other.format.implied_head):
                continue
            partner = next((partners[name] for name in twins.get(operand.name, ()) if name in partners), None)
            if not partner and table and table.shape[1:] == operand.shape[1:]:
                must_be_copy = only_copies or False in (stated(side), stated(other))
                is_tied = is_head and not head and (not must_be_copy or _is_copy(operand, table, side))
                partner = table if is_tied or (anatomy.is_embedding(operand.name) and not is_head) else None
            if partner:
                del side.left[key]
                other.left = {key: each for key, each in other.left.items() if each.name != partner.name}
                both = (partner, operand) if number else (operand, partner)
                matches.append(Match(*both, how="tied weights"))


def pair_unnamed_heads(sides: Sequence[Side], matches: list[Match]) -> None:
    """A matrix that nothing else explains, and that holds the other side's embedding."""
    for number, (side, other) in enumerate((sides, sides[::-1])):
        table = other.all.get(anatomy.embedding_and_head(other.checkpoint.names)[0] or "") if side.left else None
        if not table or len(table.shape) != 2 or stated(other) is False:
            continue
        for key, operand in list(side.left.items()):
            turned = (
                operand.transposed("transposed") if operand.shape[::-1] == table.shape != operand.shape else operand
            )
            if turned.shape == table.shape and not places.is_optional(operand) and _is_copy(turned, table, side):
                del side.left[key]
                matches.append(Match(*((table, turned) if number else (turned, table)), how="tied weights"))


def _is_copy(head: Operand, embedding: Operand, side: Side) -> bool:
    with side.looking(), np.errstate(all="ignore"):
        rows = min(16, head.shape[0], embedding.shape[0])
        ours, theirs = (each.corner(side.checkpoint.job, rows, 64) for each in (head, embedding))
        return bool(np.linalg.norm(ours - theirs) < _COPY * np.linalg.norm(theirs))
    return False
