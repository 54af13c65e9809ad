"""ONNX: initializers and Constant nodes of every graph, inline or in external files."""

from collections import ChainMap
from dataclasses import replace
from functools import partial

from inspector.core import limits, words
from inspector.core.manifest import Entry, Manifest, Scaled, Section
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.checks import TRUNCATED
from inspector.formats.onnx import explain as structure
from inspector.formats.onnx import uses, wire
from inspector.formats.onnx.program import program
from inspector.formats.onnx.scales import ScaleFinder
from inspector.formats.onnx.tensors import TensorFinder, graphs
from inspector.sources.header import HeaderReader
from inspector.sources.spool import Spools


def parse(reader: HeaderReader) -> Manifest:
    scan, file = wire.scan(reader), reader.name
    finder, all_graphs = TensorFinder(file, scan.payloads, Spools()), graphs(scan.model)
    found = [(place, entry) for place, graph in enumerate(all_graphs) for entry in finder.in_graph(graph.message)]
    limits.enforce(file, "tensors", len(found), limits.TENSORS)
    # Subgraphs may reuse a name; the later ones then go by their path.
    homes = {entry.name: place for place, entry in reversed(found)}
    renamed = checks.uniquely_named(
        entry if homes[entry.name] == place else entry._replace(name=f"{all_graphs[place].path}/{entry.name}")
        for place, entry in found
    )
    entries, truncation = checks.mark_truncated(renamed, file, reader.size)
    if scan.truncated:
        cause = f"{file} is truncated: it ends after {words.size(reader.size)}, in the middle of the model."
        if not entries:
            raise FormatError(f"{cause} No tensor can be read. Download it again.")
        truncation = [TRUNCATED.found(f"{cause} Later tensors are lost.")]
    scopes: list[ChainMap[str, Entry]] = []
    for graph in all_graphs:
        scopes.append(ChainMap() if graph.outer is None else scopes[graph.outer].new_child())
    for (place, original), entry in zip(found, entries, strict=True):
        scopes[place][original.name] = entry
    scaled: list[Scaled] = []
    for graph, scope in zip(all_graphs, scopes, strict=True):
        scaled += ScaleFinder(graph.message, scope)
    findings = (*truncation, *checks.unreadable(renamed))
    metadata, builders = structure.metadata(scan.model), (("", partial(program, scan.model, all_graphs, scopes)),)
    wiring = None if scan.truncated else replace(uses.wiring(all_graphs, scopes), builders=builders)
    return Manifest("onnx", file, reader.size, tuple(entries), metadata, findings, tuple(scaled), wiring=wiring)


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    return list(structure.sections(wire.scan(reader).model))
