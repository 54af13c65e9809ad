"""ONNX: initializers and Constant nodes of every graph, inline or in external files."""

from inspector import limits, words
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.onnx import explain as structure
from inspector.formats.onnx import wire
from inspector.formats.onnx.scales import ScaleFinder
from inspector.formats.onnx.tensors import TensorFinder, graphs
from inspector.manifest import Entry, Finding, Manifest, Scaled, Section
from inspector.sources.header import HeaderReader


def parse(reader: HeaderReader) -> Manifest:
    scan, file = wire.scan(reader), reader.name
    finder = TensorFinder(file, scan.payloads)
    inner = [(path, graph, list(finder.in_graph(graph))) for path, graph in graphs(scan.model)]
    named: dict[str, Entry] = {}
    for path, _, found in inner:
        # Subgraphs may reuse a name; the later ones then go by their path.
        named.update({f"{path}/{each.name}" if each.name in named else each.name: each for each in found})
    limits.enforce(file, "tensors", len(named), limits.TENSORS)
    renamed = [entry._replace(name=name) for name, entry in named.items()]
    entries, truncation = checks.mark_truncated(renamed, file, reader.size)
    if scan.truncated:
        cause = f"{file} is truncated: it ends after {words.size(reader.size)}, in the middle of the model."
        if not entries:
            raise FormatError(f"{cause} No tensor can be read. Download it again.")
        truncation = [Finding("truncated", "error", None, f"{cause} Later tensors are lost. Download it again.")]
    final = {id(before): after for before, after in zip(named.values(), entries, strict=True)}
    scopes: dict[str, dict[str, Entry]] = {}
    scaled: list[Scaled] = []
    for path, graph, found in inner:
        outer = next((scopes[other] for other in reversed(scopes) if path.startswith(other + "/") or not other), {})
        own = {entry.name: final[id(entry)] for entry in found if id(entry) in final}
        scopes[path] = {**outer, **own} if own else outer
        scaled += ScaleFinder(graph, scopes[path])
    findings = (*truncation, *checks.unreadable(renamed))
    return Manifest("onnx", file, reader.size, tuple(entries), structure.metadata(scan.model), findings, tuple(scaled))


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    return list(structure.sections(wire.scan(reader).model))
