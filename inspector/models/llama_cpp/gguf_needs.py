"""What llama.cpp needs of one architecture's GGUF, and how a file's tensors fit that."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile

from inspector.core.manifest import Shape
from inspector.models.fit import Fit

Axes = tuple[str, ...]

_HIDDEN = ("hidden",)
_OUTSIDE_LAYERS: Mapping[str, Axes] = {
    **dict.fromkeys(("token_embd", "output"), ("vocabulary", "hidden")),
    **dict.fromkeys(("output_norm", "token_embd_norm"), _HIDDEN),
    **dict.fromkeys(("rope_freqs", "rope_factors_long", "rope_factors_short"), ("rotations",)),
    "position_embd": ("positions", "hidden"),
    "token_types": ("token_types", "hidden"),
    "cls": ("hidden", "hidden"),
    "cls.output": ("labels", "hidden"),
}
_IN_LAYERS: Mapping[str, Axes] = {
    **dict.fromkeys(("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), _HIDDEN),
    **dict.fromkeys(("attn_output_norm", "layer_output_norm", "ffn_gate_inp_shexp"), _HIDDEN),
    **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ("head",)),
    "attn_q": ("queries", "hidden"),
    "attn_k": ("keys", "hidden"),
    "attn_v": ("values", "hidden"),
    "attn_qkv": ("fused", "hidden"),
    "attn_output": ("hidden", "queries"),
    **dict.fromkeys(("ffn_gate", "ffn_up"), ("inner", "hidden")),
    "ffn_down": ("hidden", "inner"),
    "ffn_gate_inp": ("experts", "hidden"),
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ("experts", "expert_inner", "hidden")),
    "ffn_down_exps": ("experts", "hidden", "expert_inner"),
    **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), ("shared_inner", "hidden")),
    "ffn_down_shexp": ("hidden", "shared_inner"),
}
_APART = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class GgufNeeds:
    """`tensors` names them without their layer or `.weight`, between spaces. One that ends in `?` may be absent.

    Where Q, K and V stand apart, their biases may be there too, and `attn_qkv` may take their place.
    """

    tensors: str
    keys: tuple[str, ...] = ("attention.layer_norm_rms_epsilon",)  # Beyond those that every architecture needs.
    optional_keys: Mapping[str, str] = field(default_factory=dict)  # With their types.
    axes: Mapping[str, Axes] = field(default_factory=dict)  # Where they are not the usual ones.
    dense: str = ""  # More tensors, where there are no experts,
    sparse: str = ""  # where there are,
    shared: str = ""  # and where a shared expert has a size.
    heads_fill_hidden: bool = False  # All query heads together are as wide as the model, whatever a head's size.
    rotates_whole_heads: bool = True

    def wanted(self, sizes: Mapping[str, int], stored: Collection[str] = ()) -> Iterator[tuple[str, Shape, bool]]:
        """Each tensor's name and shape, and whether it is required."""
        mlp = f"{self.sparse} {self.shared if sizes['shared_inner'] else ''}" if sizes["experts"] else self.dense
        listed = f"{self.tensors} {mlp}".split()
        for layer in (None, *range(sizes["layers"])):
            prefix, usual = ("", _OUTSIDE_LAYERS) if layer is None else (f"blk.{layer}.", _IN_LAYERS)
            for word in _with_attention(listed, f"{prefix}attn_qkv.weight" in stored):
                name = word.removesuffix("?")
                module = name.removesuffix(".bias")
                if module not in usual:
                    continue
                shape = tuple(sizes[axis] for axis in self.axes.get(module, usual[module]))
                if name == module:
                    yield f"{prefix}{name}.weight", shape, name == word
                else:
                    yield prefix + name, shape[:1], name == word

    def fit(self, architecture: str, sizes: Mapping[str, int], stored: Mapping[str, Shape]) -> Fit:
        wanted = list(self.wanted(sizes, stored))
        shapes = {name: shape for name, shape, _ in wanted}
        return Fit(
            f"llama.cpp's {architecture}",
            len(wanted),
            {name: shape for name, shape, required in wanted if required and name not in stored},
            tuple(name for name in stored if name not in shapes and not _is_scale(name, shapes)),
            {
                name: (stored[name], shape)
                for name, shape in shapes.items()
                if name in stored and _significant(stored[name]) != _significant(shape)
            },
        )


def _with_attention(listed: list[str], is_fused: bool) -> list[str]:
    if "attn_q" not in listed:
        return listed
    if is_fused:
        return [*(word for word in listed if word not in _APART), "attn_qkv", "attn_qkv.bias?"]
    return [*listed, *(f"{module}.bias?" for module in _APART)]


def _is_scale(name: str, weights: Collection[str]) -> bool:
    module, _, ending = name.rpartition(".")
    return ending in ("scale", "input_scale") and f"{module}.weight" in weights


def _significant(shape: Shape) -> Shape:
    """To GGML every tensor has four axes, so leading ones make no difference."""
    return tuple(dropwhile(lambda length: length == 1, shape))
