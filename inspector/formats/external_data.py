"""Tensors whose bytes lie in another file than their header, as ONNX allows."""

from dataclasses import replace

from inspector.core import words
from inspector.core.job import Job
from inspector.core.manifest import Manifest
from inspector.formats import checks
from inspector.formats.checks import MISSING_SHARD
from inspector.sources.base import Source


def checked(manifest: Manifest, source: Source, job: Job) -> Manifest:
    """Flag the tensors whose data file is missing, short, or a link out of the model's folder."""
    entries, findings = list(manifest.entries), list(manifest.findings)
    paths = {entry.file for entry in entries} - {manifest.file}
    if not paths or not source.complete:
        return manifest
    for path in sorted(paths):
        if not source.has(path, job):
            cause = f"{path}, the external data of {manifest.file}, is missing. Keep or upload the two together."
        elif not source.confined(path, manifest.file):
            cause = f"{path} is a link that leads outside the model's folder. Put the data itself beside the model."
        else:
            if (size := source.known_size(path)) is not None:
                entries, truncation = checks.mark_truncated(entries, path, size)
                findings += truncation
            continue
        lost = words.plural(sum(entry.file == path for entry in entries), "tensor")
        entries = [entry._replace(problem=cause) if entry.file == path else entry for entry in entries]
        findings.append(MISSING_SHARD.found(f"{cause} {lost} cannot be read."))
    now = {entry.name: entry for entry in entries}
    scaled = tuple(each.with_entries(lambda entry: now.get(entry.name, entry)) for each in manifest.scaled)
    return replace(manifest, entries=tuple(entries), findings=tuple(findings), scaled=scaled)
