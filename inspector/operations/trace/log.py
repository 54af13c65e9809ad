"""The output of llama.cpp's debug callback, however it was captured."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.manifest import Shape

EDGE = 3
"""Of a longer axis, this many values are printed at each end."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(r"\b(?:ggml_debug|\w*cb_eval):")
_NODE = re.compile(r"\s*(.{1,200}?) = \((\w+)\) +(\w+)\((.*)\) = \{(\d{1,9}), (\d{1,9}), (\d{1,9}), (\d{1,9})\}")
_SOURCE = re.compile(r"([\w.]+)\.(weight|bias)\{")
_NUMBER = r"-?(?:\d+[.,]\d+|nan(?:\(ind\))?|inf)"
_ROW = re.compile(rf"\[((?:\s*(?:{_NUMBER}|\.\.\.),?)+)\s*\],")
# A sum has six decimals, so one with fewer at the very end of a log was cut.
_SUM = re.compile(rf"sum = ({_NUMBER})(?:(?=\s)|(?<=[.,]\d{{6}})|(?<!\d))")
_LOG_LINE = re.compile(r"(?:^\d+|\d)\.\d\d\.\d{3}\.\d{3} [A-Z] [^\n]*\n?", re.MULTILINE)
_TOKEN_COUNT = re.compile(r"number of input tokens = (\d+)")
_TOKEN = re.compile(r"(?:[\d.]+ [A-Z] )?\s+(\d{1,9})\s*")


@dataclass
class Node:
    """`weight` is the name, without its ending, of the weight or bias that the operation takes."""

    name: str
    operation: str
    weight: str | None
    shape: Shape
    printed: list[float] = field(default_factory=list)
    total: float | None = None

    @property
    def starts_a_pass(self) -> bool:
        return (self.weight, self.operation) == ("token_embd", "GET_ROWS")

    @property
    def is_whole(self) -> bool:
        return self.total is not None and len(self.printed) == math.prod(map(len, shown_indices(self.shape)))


@dataclass(frozen=True)
class Log:
    """`nodes` are the whole ones of the last pass. `is_cut` if a node was begun after the last of them."""

    nodes: list[Node]
    tokens: tuple[int, ...] | None
    damaged: int
    is_cut: bool = False

    @property
    def positions(self) -> int | None:
        """How many tokens that pass ran."""
        return self.nodes[0].shape[2] if self.nodes and self.nodes[0].starts_a_pass else None

    def reaches_its_end(self, wants_embeddings: bool) -> bool:
        endings = ("result_output", "result_embd", *(["result_norm"] if wants_embeddings else []))
        return not self.is_cut and any(node.name.startswith(endings) for node in self.nodes)


def shown_indices(shape: Shape) -> list[range | list[int]]:
    """For four axes, the indices that get printed. The outermost is never shortened."""
    ends = [range(n) if n <= 2 * EDGE else [*range(EDGE), *range(n - EDGE, n)] for n in shape[1:]]
    return [range(shape[0]), *ends]


def corners(values: Array) -> Array:
    return values[np.ix_(*map(list, shown_indices(values.shape)))].reshape(-1)


def decode(data: bytes) -> str:
    """PowerShell redirects into UTF-16, with a byte-order mark or without."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", errors="replace")
    if data[:400].count(0) > 50:
        little_endian = data[1:400:2].count(0) > data[:400:2].count(0)
        return data.decode("utf-16-le" if little_endian else "utf-16-be", errors="replace")
    return data.decode("utf-8-sig", errors="replace")


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("(ind)", ""))


def parse(data: bytes) -> Log:
    text = _COLOUR.sub("", decode(data)).replace("\xa0", " ")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    nodes, is_cut = [], False
    for block in _PREFIX.split(text)[1:]:
        # stderr's lines land in the middle of stdout's when both go to one file.
        block = _LOG_LINE.sub("", block)
        if header := _NODE.match(block[:1000].replace("\n", "")):
            body, source = block[block.find("[") :], _SOURCE.search(header[4])
            shape = tuple(map(int, reversed(header.groups()[4:])))
            node = Node(header[1].strip(), header[3], source[1] if source else None, shape)
            node.printed = [_number(number) for row in _ROW.findall(body) for number in re.findall(_NUMBER, row)]
            node.total = _number(total[1]) if (total := _SUM.search(body)) else None
            nodes.append(node)
        is_cut = not (header and node.is_whole)
    # A warm-up run comes first, so only the last pass through the model counts.
    starts = [place for place, node in enumerate(nodes) if node.starts_a_pass]
    start = max(starts, default=0)
    whole = [node for node in nodes[start:] if node.is_whole]
    damaged = sum(bool(node.weight) and not node.is_whole for node in nodes[start:])
    return Log(whole, _tokens(text), damaged, is_cut)


def _tokens(text: str) -> tuple[int, ...] | None:
    if not (stated := _TOKEN_COUNT.search(text)):
        return None
    count = int(stated[1])
    lines = text[stated.end() :].split("\n")[1:]
    tokens = [int(token[1]) for line in lines if len(line) < 40 and (token := _TOKEN.fullmatch(line))]
    return tuple(tokens[:count]) if len(tokens) >= count else None
