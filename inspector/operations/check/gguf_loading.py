"""Would llama.cpp load it?"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Manifest, Shape
from inspector.core.mends import Mend
from inspector.formats.checks import MISSING_SHARD
from inspector.formats.gguf.fields import Fields, Metadata
from inspector.models import families
from inspector.models.llama_cpp import gguf_keys
from inspector.models.llama_cpp.gguf_keys import MERGES, TOKEN_TYPE_COUNT, TOKENIZER, TOKENS
from inspector.models.llama_cpp.gguf_needs import GgufNeeds
from inspector.operations.check import misfits
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

MISSING_KEY = Rule(
    "missing-key",
    "error",
    "loading",
    "A GGUF lacks a key that llama.cpp requires. A note if it has no tokenizer at all, as for another runtime.",
    "llama.cpp refuses the file.",
    "A converter or an editor of metadata left it out. Convert the model again.",
)
BAD_KEY = Rule(
    "bad-key",
    "error",
    "loading",
    "A GGUF's metadata key has a type, a length or a value that llama.cpp does not accept.",
    "llama.cpp refuses the file. It converts no types, not even from i32 to u32.",
    "It was probably edited, or written by a script. Correct it, or convert the model again.",
    fix="Gives a number the type that llama.cpp wants, if that type holds it.",
)
SURPLUS_TENSOR = Rule(
    "surplus-tensor",
    "error",
    "loading",
    "A GGUF holds a tensor for which its architecture has no place.",
    'llama.cpp refuses the file, with "wrong number of tensors".',
    "The architecture or its counts are not this model's, or the file is for a fork. Convert the model again.",
)

_ARCHITECTURE = "general.architecture"
_SPLIT_TYPES = {"split.no": "u16", "split.tensors.count": "i32"}
_UNSOUND_KEYS = "its tensors cannot be judged until its keys are sound"
_ALIGNED = 32
_F32_MAX = 3.4e38
_WITHOUT_TOKENS = ("none", "no_vocab")


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    first = subject.files.manifests[0]
    metadata = first.metadata
    if not isinstance(metadata, Metadata):
        return
    if not subject.checkpoint.has_all_files:
        yield skipped("loading", "not all of its files could be read")
        return
    if faults := [*_split_faults(subject, metadata)] or [*_lost_architecture(metadata)]:
        yield from faults
        yield skipped("loading", _UNSOUND_KEYS)
        return
    stored = {entry.name: entry.shape for manifest in subject.files.manifests for entry in manifest.entries}
    if obstacle := _obstacle(metadata, stored):
        yield skipped("loading", obstacle)
        return
    architecture = metadata[_ARCHITECTURE]
    family = families.of(architecture)
    needs = family.gguf_needs if family.gguf == architecture else None
    if not needs and not _is_known(architecture):
        yield skipped("loading", f"the architecture `{architecture[:80]}` is newer than us, or for another runtime")
        return
    # Each step relies on the keys that the one before has found sound.
    faults = [*_key_faults(metadata, architecture, needs)] or [*_value_faults(metadata, architecture, needs)]
    if faults:
        yield from faults
        yield skipped("loading", _UNSOUND_KEYS)
        return
    yield from _misaligned(subject)
    yield from _tokenizer(subject, first, metadata)
    if not needs:
        yield skipped("loading", f"its keys were checked, but the tensors of `{architecture}` are not known to us")
        return
    yield from _tensors(architecture, needs, gguf_keys.sizes(metadata, architecture, needs), stored)
    yield examined("loading", f"keys, names and shapes fit llama.cpp's {architecture}, by our record of it")


def _misaligned(subject: Subject) -> Iterator[Finding]:
    """The format allows a smaller alignment, and such a file loads if its data happens to start on a multiple."""
    for manifest in subject.files.manifests:
        if manifest.entries and (first := min(manifest.entries, key=lambda entry: entry.offset)).offset % _ALIGNED:
            yield BAD_KEY.found(
                f"`general.alignment` puts the tensors of {first.file} at byte {first.offset:,}, and llama.cpp maps "
                f"them only from a multiple of {_ALIGNED}."
            )
            return


def _is_known(architecture: str) -> bool:
    import gguf

    return architecture != "clip" and architecture in gguf.MODEL_ARCH_NAMES.values()


def _obstacle(metadata: Metadata, stored: Mapping[str, Shape]) -> str | None:
    architecture, kind = metadata.get(_ARCHITECTURE), metadata.get("general.type")
    if kind in ("adapter", "imatrix", "mmproj"):
        return f"it is no model but an {kind}, which llama.cpp loads beside one"
    if not stored:
        return "it holds no tensors, as a vocabulary on its own does"
    if not isinstance(architecture, str) or not gguf_keys.own_keys(metadata, architecture):
        return "it has none of an architecture's keys, so it is for another runtime than llama.cpp"
    if TOKENIZER not in metadata and not any(name.startswith(("blk.", "token_embd.")) for name in stored):
        return "it has neither a tokenizer nor llama.cpp's names, so it is for another runtime"
    if metadata["GGUF.version"] == 1:
        return "it is GGUF version 1, which only llama.cpp of 2023 reads"
    if metadata["GGUF.byte_order"] == "big":
        return "it is big-endian, which llama.cpp reads only on such a machine"
    if any(name.startswith(("v.", "mm.")) for name in stored):
        return "it holds its vision tower, as Ollama's files do; llama.cpp wants that in a file of its own"
    return None


def _lost_architecture(metadata: Metadata) -> Iterator[Finding]:
    is_for_llama_cpp = TOKENIZER in metadata and any(key.endswith(".block_count") for key in metadata)
    if is_for_llama_cpp and not isinstance(metadata.get(_ARCHITECTURE), str):
        yield MISSING_KEY.found(f"{_ARCHITECTURE} is missing, or is no string.")


def _split_faults(subject: Subject, metadata: Metadata) -> Iterator[Finding]:
    manifests, parts = subject.files.manifests, metadata.get("split.count")
    if type(parts) is not int or parts < 2:
        return
    if parts != len(manifests):
        yield MISSING_SHARD.found(
            f"{subject.file_name} is one of {parts} parts, and its name leads to {len(manifests)}.",
            remedy=f"llama.cpp finds the parts by their names. Keep them together, as NAME-00001-of-{parts:05}.gguf.",
        )
        return
    for key, kind in _SPLIT_TYPES.items():
        if metadata.types.get(key) != kind:
            yield BAD_KEY.found(f"{key} is missing, or is no {kind}.")
    mixed = "The parts were renamed, or come from different conversions. Download them again."
    for number, manifest in enumerate(manifests):
        if manifest.metadata.get("split.no") != number:
            yield BAD_KEY.found(f"The split.no of {manifest.file} is not {number}.", remedy=mixed)
    held = sum(len(manifest.entries) for manifest in manifests)
    if metadata.get("split.tensors.count") != held:
        yield BAD_KEY.found(f"The parts hold {held:,} tensors, which is not their split.tensors.count.", remedy=mixed)


def _key_faults(metadata: Metadata, architecture: str, needs: GgufNeeds | None) -> Iterator[Finding]:
    for key in gguf_keys.required(architecture, needs):
        if key not in metadata:
            yield MISSING_KEY.found(f"{key} is missing.")
    layers = metadata.get(f"{architecture}.block_count")
    for key, wanted in gguf_keys.types(architecture, needs).items():
        kind, own_key = metadata.types.get(key, wanted), key.removeprefix(f"{architecture}.")
        is_array = kind.startswith("array")
        # An architecture that we have no record of may take any of its keys layer by layer.
        if kind == wanted or (is_array and not needs and own_key != key and own_key != "block_count"):
            continue
        if own_key not in gguf_keys.PER_LAYER or kind not in ("array of u32", "array of i32"):
            yield BAD_KEY.found(
                f"{key} has the type {kind}, and llama.cpp wants {wanted}.", mend=_retyping(key, metadata[key], wanted)
            )
        elif type(layers) is int and (length := gguf_keys.length(metadata[key])) != layers:
            yield BAD_KEY.found(f"{key} has {length} values for {layers} layers.")


def _retyping(key: str, value: object, wanted: str) -> Mend | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if wanted == "u32" and 0 <= value < 2**32 and value == int(value):
        return Mend("set", keys=((key,),), value=int(value))
    return Mend("set", keys=((key,),), value=float(value)) if wanted == "f32" and abs(value) < _F32_MAX else None


def _value_faults(metadata: Metadata, architecture: str, needs: GgufNeeds | None) -> Iterator[Finding]:
    own = gguf_keys.own_keys(metadata, architecture)
    if own.get("rope.scaling.type", "none") not in gguf_keys.ROPE_SCALINGS:
        yield BAD_KEY.found(f"{architecture}.rope.scaling.type is none of {words.listed(gguf_keys.ROPE_SCALINGS)}.")
    if not needs:
        return
    sizes = gguf_keys.sizes(metadata, architecture, needs)
    if not 0 < sizes["layers"] <= gguf_keys.MOST_LAYERS:
        yield BAD_KEY.found(f"{architecture}.block_count is {sizes['layers']:,}, not 1 to {gguf_keys.MOST_LAYERS}.")
    experts, used = sizes["experts"], own.get("expert_used_count", 0)
    if used > experts or (experts and not used):
        yield BAD_KEY.found(f"{architecture}.expert_used_count is {used}, and its expert_count is {experts}.")
    if sizes["heads"] < 1:
        yield BAD_KEY.found(f"{architecture}.attention.head_count is {sizes['heads']}.")
    elif needs.rotates_whole_heads and sizes["rotated"] != sizes["head"]:
        fact = f"{architecture}.rope.dimension_count is {sizes['rotated']}, but a head is {sizes['head']} wide."
        yield BAD_KEY.found(fact)
    if "token_types" in needs.tensors and not sizes["token_types"]:
        yield MISSING_KEY.found(f"{TOKEN_TYPE_COUNT} is missing, or zero.")


def _tokenizer(subject: Subject, manifest: Manifest, metadata: Metadata) -> Iterator[Finding | Checked]:
    kind, pre = metadata.get(TOKENIZER), metadata.get("tokenizer.ggml.pre")
    if kind is None and TOKENS not in metadata:
        remedy = "Runtimes that bring their own may load it. For llama.cpp, convert the model with its tokenizer."
        yield MISSING_KEY.found("It has no tokenizer, so llama.cpp refuses it.", severity="note", remedy=remedy)
        yield skipped("loading", "without a tokenizer it is not for llama.cpp, and other runtimes are not asked")
        return
    if kind in _WITHOUT_TOKENS:
        return
    merges = (MERGES,) if kind in ("gpt2", "gemma4") and pre != "kimi-k2" else ()
    if lost := [key for key in (TOKENIZER, TOKENS, *merges) if key not in metadata]:
        yield from (MISSING_KEY.found(f"{key} is missing.") for key in lost)
        return
    if merges and metadata.types[MERGES] != "array of string":
        yield BAD_KEY.found(f"{MERGES} has the type {metadata.types[MERGES]}, and llama.cpp wants array of string.")
    if kind not in gguf_keys.TOKENIZERS:
        yield skipped("loading", f"the tokenizer `{str(kind)[:80]}` is newer than us, or for another runtime")
    elif kind == "gpt2" and pre and pre not in gguf_keys.PRE_TOKENIZERS:
        yield skipped("loading", f"the pre-tokenizer `{pre[:80]}` is newer than us, or for another runtime")
    count = gguf_keys.length(metadata[TOKENS]) or 0
    for key in ("tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if key in metadata and (length := gguf_keys.length(metadata[key]) or 0) < count:
            yield BAD_KEY.found(f"{key} has {length:,} values for {count:,} tokens.")
    if repeated := _repeated_tokens(subject, manifest):
        remedy = "An added token probably repeats one of the vocabulary. Rename it, and convert the model again."
        yield BAD_KEY.found(f"{TOKENS} holds {words.some(repeated)} more than once.", remedy=remedy)


def _repeated_tokens(subject: Subject, manifest: Manifest) -> list[str]:
    fields = Fields(subject.files.header(manifest.file))
    fields.length()
    tokens = next((value for key, value in fields.pairs((TOKENS,)) if key == TOKENS), ())
    counts = Counter(token for token in tokens if isinstance(token, str)) if isinstance(tokens, list) else {}
    # llama.cpp numbers empty tokens, and bytes that are no UTF-8 only look alike here.
    return [repr(token[:40]) for token, count in counts.items() if count > 1 and token and "\ufffd" not in token]


def _tensors(
    architecture: str, needs: GgufNeeds, sizes: Mapping[str, int], stored: Mapping[str, Shape]
) -> Iterator[Finding | Checked]:
    embedding = stored.get("token_embd.weight", ())
    if len(embedding) == 2 and embedding[0] != sizes["vocabulary"]:
        # The tokenizer's examiner reports that, and it should not be repeated for each table.
        if sizes["vocabulary"]:
            yield skipped("loading", "llama.cpp wants exactly one embedding row for each token")
        sizes = {**sizes, "vocabulary": embedding[0]}
    fit = needs.fit(architecture, sizes, stored)
    if misfits.wrapper_of(fit) or len(fit.unexpected) == len(stored):
        yield from misfits.findings(fit, stored, {})
        return
    yield from misfits.findings(replace(fit, unexpected=()), stored, {})
    if fit.unexpected:
        labels = [series.label for series in names.series(names.natural_sorted(fit.unexpected))]
        fact = f"{fit.model} of {words.plural(sizes['layers'], 'layer')} has no place for {words.some(labels)}."
        yield SURPLUS_TENSOR.found(fact, fit.unexpected[0], others=fit.unexpected[1:])
    usual = Counter(map(names.series_of, stored))
    for name, _, required in needs.wanted(sizes, stored):
        if not required and name not in stored and 2 * usual[names.series_of(name)] >= sizes["layers"]:
            fact = f"{name} is missing, although other layers have theirs. llama.cpp runs without it."
            yield MISSING_TENSOR.found(fact, name, severity="warning")
