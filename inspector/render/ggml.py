"""A tensor as llama.cpp's debug callback prints it, so that the two can lie side by side."""

from collections.abc import Iterator

from inspector.operations.edges import Edges
from inspector.operations.trace.log import shown_indices


def lines(edges: Edges) -> Iterator[str]:
    yield f"{edges.name} = ({edges.dtype.lower()}) = {{{', '.join(map(str, edges.shape[::-1]))}}}"
    outer, planes, rows, _ = shown_indices(edges.shape)
    blocks = sorted({index[0] for index in edges.rows})
    for block in blocks:
        yield "    ["
        for plane in planes:
            if plane and plane - 1 not in planes:
                yield "        ..., "
            yield "        ["
            for row in rows:
                if row and row - 1 not in rows:
                    yield "            ..., "
                ends = (", ".join(f"{value:12.4f}" for value in end.tolist()) for end in edges.rows[block, plane, row])
                yield f"            [{',    ..., '.join(ends)}  ],"
            yield "        ],"
        yield "    ]"
    if blocks and len(outer) > len(blocks):
        yield "    ..."
    yield f"    sum = {edges.total:f}"
