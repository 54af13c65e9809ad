"""Will it fit? The bytes of the weights and of the KV cache, from headers alone."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names, words
from inspector.core.displayed import Displayed
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.models.adapting import adapters
from inspector.models.kv_cache import in_llama_cpp, in_transformers
from inspector.models.kv_cache.layers import Layer, UnknownCacheError
from inspector.models.llama_cpp import gguf_settings
from inspector.models.training import training_state

_LONGEST_CONTEXT = 1 << 30
_USUAL_CONTEXT = 8192
_BYTES_A_VALUE = 2
_MASK = re.compile(r"\.(attn|attention)\.(masked_)?bias$")
_ROUTED = re.compile(
    r"(?<!shared_)experts\.|_exps\.|block_sparse_moe\.(input|output)_linear\.|ffn_(gate|up|down)\.\d+\."
)
_NUMBERED_EXPERT = re.compile(r"(?:experts|ffn_(?:gate|up|down))\.(\d{1,9})\.")
_LAYER = re.compile(r"(?:blk|(?:model\.)?(?:language_model\.)?(?:model\.)?layers)\.(\d{1,9})\.")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")


@dataclass(frozen=True)
class CachedLayers:
    """Layers of one kind and size. `nbytes` is for all of them."""

    kind: str
    layers: int
    tokens: int
    nbytes: int


@dataclass(frozen=True)
class Memory(Displayed):
    """Bytes for one sequence of `context` tokens and a 16-bit cache, as `runtime` lays it out.

    A figure that the headers do not decide is None, and `notes` say why. Only a mixture has `active_parameters`.
    """

    context: int
    weights: int | None
    kv_cache: int | None
    total: int | None
    parameters: int | None
    active_parameters: int | None
    runtime: str
    layers: tuple[CachedLayers, ...]
    notes: tuple[str, ...]
    left_out: tuple[str, ...]


def parse_context(given: object) -> int:
    """As model cards have it, `32k` is 32,768 tokens."""
    match = re.fullmatch(r"([0-9]{1,12})([km]?)", re.sub("[,_ ]", "", str(given).lower()))
    tokens = int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]] if match else 0
    if not 0 < tokens <= _LONGEST_CONTEXT:
        raise UsageError(
            f"Cannot read the context `{str(given)[:40]}`. Give 1 to {_LONGEST_CONTEXT:,} tokens, such as 8192 or 32k."
        )
    return tokens


def usual_context(checkpoint: Checkpoint) -> int:
    return min(anatomy.number(_settings(checkpoint), "max_position_embeddings") or _USUAL_CONTEXT, _USUAL_CONTEXT)


def estimate(checkpoint: Checkpoint, context: int) -> Memory:
    checkpoint = checkpoint.as_stored(False)
    tensors, settings = checkpoint.listing().tensors, _settings(checkpoint)
    is_gguf = checkpoint.files.format.dialect == "gguf"
    surplus = _not_weights(checkpoint, tensors, settings)
    weights = [info for info in tensors if info.name not in surplus]
    notes = list(_notes(tensors, surplus, settings, context))
    is_whole = checkpoint.has_all_files and all(info.nbytes or not info.problem for info in weights)
    if not is_whole:
        notes.append("The size of the weights is unknown: some of its files or tensors are missing or unreadable.")
    try:
        layers = _layers(checkpoint, weights, context, is_gguf)
    except UnknownCacheError as error:
        layers = None
        notes.append(f"The KV cache is unknown: {error}.")
    groups = tuple(
        CachedLayers(layer.kind, count, layer.tokens, count * layer.tokens * layer.width * _BYTES_A_VALUE)
        for layer, count in Counter(layers or ()).items()
    )
    nbytes = sum(info.nbytes for info in weights) if is_whole else None
    cache = None if layers is None else sum(group.nbytes for group in groups)
    counted = [info for info in weights if not names.is_auxiliary(info.name)]
    active = _active(counted, settings) if is_whole else None
    if is_whole and active is None and any(_ROUTED.search(info.name) for info in counted):
        notes.append("The active parameters are unknown: its settings and its experts' tensors do not tell.")
    return Memory(
        context=context,
        weights=nbytes,
        kv_cache=cache,
        total=None if nbytes is None or cache is None else nbytes + cache,
        parameters=sum(info.numel for info in counted) if is_whole else None,
        active_parameters=active,
        runtime="llama.cpp" if is_gguf else "transformers",
        layers=groups,
        notes=tuple(notes),
        left_out=tuple(_left_out(checkpoint, groups, settings)),
    )


def _settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    files = checkpoint.files
    files.read_headers()
    if files.format.dialect == "gguf":
        return gguf_settings.read(files.manifests[0].metadata, lambda name: None).values
    return {**anatomy.settings(checkpoint), **in_transformers.text_settings(checkpoint.config)}


def _not_weights(checkpoint: Checkpoint, tensors: Sequence[TensorInfo], settings: Mapping[str, Any]) -> dict[str, str]:
    """For each tensor that a loader drops, what it is."""
    found = dict.fromkeys(checkpoint.files.aliases(), "tied copies")
    found |= {info.name: "training state" for info in tensors if training_state.is_state(info.name)}
    found |= {info.name: "attention masks" for info in tensors if len(info.shape) in (0, 4) and _MASK.search(info.name)}
    tables = [info for info in tensors if anatomy.is_token_table(info) and info.name not in found]
    embeddings = [info for info in tables if anatomy.is_embedding(info.name)]
    # Where the two configs disagree, the outer one decides.
    is_tied = checkpoint.config.get("tie_word_embeddings", settings.get("tie_word_embeddings"))
    if is_tied is True and embeddings and checkpoint.files.settings is None:
        first = embeddings[0]
        shares_one = any(info.name.endswith("shared.weight") for info in embeddings)
        for info in tables:
            is_copy = info is not first and (info.shape, info.kind) == (first.shape, first.kind)
            if is_copy and (shares_one or (anatomy.is_head(info.name) and not _is_ahead(info.name, settings))):
                found[info.name] = "tied copies"
    return found


def _layers(checkpoint: Checkpoint, weights: Sequence[TensorInfo], context: int, is_gguf: bool) -> list[Layer]:
    if adapters.is_adapter(checkpoint.names):
        raise UnknownCacheError("an adapter has the cache of its base model")
    if is_gguf:
        return in_llama_cpp.layers(checkpoint.files.manifests[0].metadata, context)
    layers = in_transformers.layers(checkpoint.config, context)
    # A key that the config leaves out may have another default than the usual one. The shapes would show it.
    for info in weights:
        match = _LAYER.match(info.name) if info.name.endswith(".self_attn.k_proj.weight") else None
        layer = layers[int(match[1])] if match and int(match[1]) < len(layers) else None
        if layer and layer.width and anatomy.is_float(info) and info.shape[:1] != (layer.width // 2,):
            raise UnknownCacheError(f"its config does not fit the shape of {info.name}")
    return layers


def _is_ahead(name: str, settings: Mapping[str, Any]) -> bool:
    """Of the layers that predict further tokens, which plain decoding does not run."""
    match, count = _LAYER.match(name), anatomy.number(settings, "num_hidden_layers")
    return bool(re.search(r"(^|\.)mtp[._]", name) or (match and count and int(match[1]) >= count))


def _active(weights: Sequence[TensorInfo], settings: Mapping[str, Any]) -> int | None:
    experts, chosen = (_first_number(settings, keys) for keys in (_EXPERTS, _CHOSEN))
    used = [info for info in weights if not _is_ahead(info.name, settings)]
    routed = [info for info in used if _ROUTED.search(info.name)]
    if not (routed and experts and chosen and chosen <= experts):
        return None
    numbers = {info.name: int(match[1]) for info in routed if (match := _NUMBERED_EXPERT.search(info.name))}
    stacks = {info.shape[:1] for info in routed if info.name not in numbers}
    is_packed = any(not anatomy.is_float(info) for info in routed)
    if is_packed or stacks - {(experts,)} or len(set(numbers.values())) not in (0, experts):
        return None
    idle = sum(info.numel for info in routed) * (experts - chosen) // experts
    return sum(info.numel for info in used) - idle


def _first_number(settings: Mapping[str, Any], keys: Sequence[str]) -> int | None:
    """Some configs repeat it for each layer."""
    for key in keys:
        listed = value if isinstance(value := settings.get(key), list) else [value]
        if listed and type(listed[0]) is int and listed.count(listed[0]) == len(listed) and listed[0] > 0:
            return listed[0]
    return None


def _notes(
    tensors: Sequence[TensorInfo], surplus: Mapping[str, str], settings: Mapping[str, Any], context: int
) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for info in tensors:
        if info.name in surplus:
            sizes[surplus[info.name]] += info.nbytes
    if sizes:
        parts = [f"{words.size(nbytes)} of {what}" for what, nbytes in sizes.items()]
        yield f"Not counted as weights: {words.listed(parts)}."
    if ahead := sum(info.nbytes for info in tensors if info.name not in surplus and _is_ahead(info.name, settings)):
        yield f"{words.size(ahead)} of the weights lie beyond the model's last layer, and a runtime may not load them."
    if (longest := anatomy.number(settings, "max_position_embeddings")) and context > longest:
        yield f"Its settings give a context of {words.plural(longest, 'token')}, which is less than was asked for."


def _left_out(checkpoint: Checkpoint, groups: Sequence[CachedLayers], settings: Mapping[str, Any]) -> Iterator[str]:
    yield from ("activations", "the runtime's own buffers")
    if any(group.kind == "recurrent" for group in groups) or settings.get("model_type") == "falcon_h1":
        yield "the fixed-size state of recurrent layers"
    files = checkpoint.files
    is_gguf = files.format.dialect == "gguf"
    # A repo keeps its large quants in folders, and the projector at its top.
    folders = {posixpath.dirname(files.chosen[0]), *([""] if files.source.commit else [])}
    beside = [each for folder in folders for each in files.source.listing(folder)] if is_gguf else ()
    if any("mmproj" in each.lower() and each not in files.chosen for each in beside):
        yield "the projector in the mmproj file"
    if adapters.is_adapter(checkpoint.names):
        yield "the base model"
