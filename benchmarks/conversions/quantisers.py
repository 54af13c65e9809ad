"""The makers' own libraries behind one interface, for `quantisations`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]
_GROUP = 64
_AWQ_FOLDS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
}


@dataclass(frozen=True)
class Quantiser:
    """`weights` are the model's after any rescaling. `pack` is given a module's name and its weight."""

    label: str
    config: dict[str, Any]
    weights: Tensors
    pack: Callable[[str, torch.Tensor], Tensors]
    decode: Callable[[Tensors, torch.Size], torch.Tensor]
    codes: str = "weight"


def everyone(model: Any, tokenizer: Any, samples: torch.Tensor) -> Iterator[Quantiser]:
    weights, hessians = _weights(model), _hessians(model, samples)
    yield from _bitsandbytes(weights)
    yield from _mlx(weights)
    yield from _compressed_tensors(weights, hessians)
    yield from _awq(weights, hessians, model.config)
    yield from _auto_round(copy.deepcopy(model), tokenizer, samples)


def _weights(model: Any) -> Tensors:
    return {name: each.detach().float().clone() for name, each in model.named_parameters()}


def _hessians(model: Any, samples: torch.Tensor) -> Tensors:
    hessians = {}

    def keep(name: str, module: Any, inputs: tuple[torch.Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        hessians[name] = 2 * rows.T @ rows / len(rows)

    linears = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    hooks = [module.register_forward_pre_hook(partial(keep, name)) for name, module in linears.items()]
    with torch.no_grad():
        model(samples)
    for hook in hooks:
        hook.remove()
    return hessians


def _bitsandbytes(weights: Tensors) -> Iterator[Quantiser]:
    from bitsandbytes import functional

    def pack(kind: str, module: str, weight: torch.Tensor) -> Tensors:
        codes, state = functional.quantize_4bit(weight, compress_statistics=kind == "nf4", quant_type=kind)
        return {"weight": codes} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}

    def decode(parts: Tensors, shape: torch.Size) -> torch.Tensor:
        state = {name.removeprefix("weight."): part for name, part in parts.items() if name != "weight"}
        return functional.dequantize_4bit(parts["weight"], functional.QuantState.from_dict(state, "cpu"))

    def pack_int8(module: str, weight: torch.Tensor) -> Tensors:
        return dict(zip(("weight", "SCB"), functional.int8_vectorwise_quant(weight.half()), strict=False))

    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    for kind in ("nf4", "fp4"):
        yield Quantiser(f"bitsandbytes {kind}", config, weights, partial(pack, kind), decode)
    yield Quantiser(
        "bitsandbytes int8",
        config,
        weights,
        pack_int8,
        lambda parts, _: functional.int8_vectorwise_dequant(*parts.values()),
    )


def _mlx(weights: Tensors) -> Iterator[Quantiser]:
    import mlx.core as mx

    def pack(settings: dict[str, Any], module: str, weight: torch.Tensor) -> Tensors:
        parts = (torch.from_numpy(np.array(part)) for part in mx.quantize(mx.array(weight.numpy()), **settings))
        return dict(zip(("weight", "scales", "biases"), parts, strict=False))

    def decode(settings: dict[str, Any], parts: Tensors, shape: torch.Size) -> torch.Tensor:
        arrays = (mx.array(part.numpy()) for part in parts.values())
        return torch.from_numpy(np.array(mx.dequantize(*arrays, **settings, dtype=mx.float32)))

    affine = [("affine", bits, _GROUP) for bits in (2, 3, 4, 6, 8)]
    for mode, bits, group in [*affine, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]:
        settings = {"mode": mode, "bits": bits, "group_size": group}
        coders = partial(pack, settings), partial(decode, settings)
        yield Quantiser(f"MLX {mode} {bits}", {"quantization": settings}, weights, *coders)


def _compressed_tensors(weights: Tensors, hessians: Tensors) -> Iterator[Quantiser]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    def pack(scheme: Any, compressor: Any, by_gptq: bool, module: str, weight: torch.Tensor) -> Tensors:
        settings, state = scheme.weights, {"weight": weight}
        overall = generate_gparam(*weight.aminmax()) if settings.strategy == "tensor_group" else None
        if settings.strategy == "block":
            high = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
            low = -high
        else:
            low, high = weight.unflatten(1, (-1, settings.group_size or weight.shape[1])).aminmax(dim=2)
        scale, zero = calculate_qparams(low, high, settings, overall)
        if by_gptq:
            batch = (
                each if each is None else each.clone()[None]
                for each in (weight, hessians[module], scale, zero, overall)
            )
            state["weight"] = quantize_weight(*batch, settings)[0][0]
        extras = {"weight_scale": scale, "weight_global_scale": overall}
        extras["weight_zero_point"] = None if settings.symmetric else zero
        return compressor.compress(state | {name: each for name, each in extras.items() if each is not None}, scheme)

    def decode(scheme: Any, compressor: Any, parts: Tensors, shape: torch.Size) -> torch.Tensor:
        return compressor.decompress(dict(parts), scheme)["weight"]

    for preset, form, bits, by_gptq in [
        ("FP8_DYNAMIC", "float-quantized", 8, False),
        ("FP8_DYNAMIC", "float-quantized", 8, True),
        ("FP8_BLOCK", "float-quantized", 8, False),
        ("W8A8", "int-quantized", 8, True),
        ("W4A16_ASYM", "pack-quantized", 4, False),
        ("W4A16", "pack-quantized", 4, True),
        ("W4A16", "pack-quantized", 3, True),
        ("NVFP4A16", "nvfp4-pack-quantized", 4, False),
        ("NVFP4A16", "nvfp4-pack-quantized", 4, True),
        ("MXFP4A16", "mxfp4-pack-quantized", 4, False),
    ]:
        scheme, compressor = preset_name_to_scheme(preset, ["Linear"]), BaseCompressor.get_value_from_registry(form)
        if form == "pack-quantized":
            scheme.weights.group_size, scheme.weights.num_bits = _GROUP, bits
        if by_gptq:
            scheme.weights.actorder = "weight"
        config = {"quant_method": "compressed-tensors", "format": form}
        config["config_groups"] = {"0": scheme.model_dump(mode="json")}
        yield Quantiser(
            f"compressed-tensors {preset} {bits}{' by GPTQ' if by_gptq else ''}",
            {"quantization_config": config},
            weights,
            partial(pack, scheme, compressor, by_gptq),
            partial(decode, scheme, compressor),
            "weight_packed" if "pack" in form else "weight",
        )


def _linear(weight: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def _grid(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = weight.unflatten(1, (-1, _GROUP)).aminmax(dim=2)
    scale = ((high.clamp(min=0) - low.clamp(max=0)) / 15).clamp(min=1e-5).half().float()
    return scale, (-low / scale).round().clamp(0, 15)


def _on_grid(weight: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
    scale, zero = (each.repeat_interleave(_GROUP, 1) for each in (scale, zero))
    return ((weight / scale + zero).round().clamp(0, 15) - zero) * scale


def _awq_factors(weight: torch.Tensor, hessian: torch.Tensor, activations: torch.Tensor) -> torch.Tensor:
    """The power of the activations' size that costs the layer's output least."""

    def loss(factors: torch.Tensor) -> float:
        error = _on_grid(weight * factors, *_grid(weight * factors)) / factors - weight
        return float((error @ hessian * error).sum())

    powers = (activations.clamp(min=1e-4) ** power for power in (0.1, 0.3, 0.5, 0.7))
    return min((each / (each.max() * each.min()).sqrt() for each in powers), key=loss)


def _awq_clipped(weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """Each group clipped by up to a half, as far as is best for the output."""
    groups = weight.unflatten(1, (-1, _GROUP))
    blocks = torch.stack([hessian[at : at + _GROUP, at : at + _GROUP] for at in range(0, len(hessian), _GROUP)])
    limits = torch.linspace(1, 0.55, 10)[:, None, None] * groups.abs().amax(2)
    losses = []
    for limit in limits[..., None]:
        clipped = groups.clamp(-limit, limit).flatten(1)
        error = (_on_grid(clipped, *_grid(clipped)) - weight).view_as(groups)
        losses.append((torch.einsum("rgi,gij->rgj", error, blocks) * error).sum(2))
    best = limits.gather(0, torch.stack(losses).argmin(0)[None])[0, ..., None]
    return groups.clamp(-best, best).flatten(1)


def _awq(weights: Tensors, hessians: Tensors, config: Any) -> Iterator[Quantiser]:
    """The search is written here, since llm-compressor's needs a GPU. auto-round packs it in AutoAWQ's layout."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    weights, hessians = dict(weights), dict(hessians)
    shared = config.num_attention_heads // config.num_key_value_heads
    for layer in range(config.num_hidden_layers):
        for source, readers in _AWQ_FOLDS.items():
            before, *modules = (f"model.layers.{layer}.{name}" for name in (source, *readers))
            hessian = hessians[modules[0]]
            sizes = hessian.diagonal().sqrt()
            heads = (-1, shared if source.endswith("v_proj") else 1, config.head_dim)
            sizes = sizes.view(heads).mean(1, keepdim=True).expand(heads).flatten()
            factors = _awq_factors(torch.cat([weights[f"{each}.weight"] for each in modules]), hessian, sizes)
            for module in modules:
                weights[f"{module}.weight"] = weights[f"{module}.weight"] * factors
                hessians[module] = hessian / factors / factors[:, None]
            inverse, old = 1 / factors.view(heads)[:, 0].flatten(), weights[f"{before}.weight"]
            weights[f"{before}.weight"] = old * (inverse if old.ndim == 1 else inverse[:, None])

    def pack(module: str, weight: torch.Tensor) -> Tensors:
        weight = weight if module.endswith(("q_proj", "k_proj")) else _awq_clipped(weight, hessians[module])
        scale, zero = _grid(weight)
        grid = {"scales": scale.T.contiguous(), "zeros": zero.T.contiguous()}
        layer = WQLinear_GEMM.from_linear(_linear(_on_grid(weight, scale, zero)), 4, _GROUP, **grid, device="cpu")
        return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}

    def decode(parts: Tensors, shape: torch.Size) -> torch.Tensor:
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, _GROUP).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm", "zero_point": True}
    yield Quantiser("AWQ", {"quantization_config": settings}, weights, pack, decode, "qweight")


def _auto_round(model: Any, tokenizer: Any, samples: torch.Tensor) -> Iterator[Quantiser]:
    """Packed in GPTQ's layout, on the grid and with the roundings that the tuning chose."""
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch import QuantLinear

    weights = _weights(model)
    settings = {"bits": 4, "group_size": _GROUP, "sym": False, "iters": 10, "amp": False, "device_map": "cpu"}
    sizes = {"nsamples": len(samples), "seqlen": samples.shape[1], "batch_size": 1}
    model, _ = AutoRound(model, tokenizer, dataset=list(samples[:, None]), **settings, **sizes).quantize()

    def layer_for(shape: torch.Size) -> Any:
        layer = QuantLinear(4, _GROUP, *shape[::-1], False)
        layer.device = "cpu"
        return layer

    def pack(module: str, weight: torch.Tensor) -> Tensors:
        tuned, layer = model.get_submodule(module), layer_for(weight.shape)
        scale, zero = tuned.scale.float().reshape(len(weight), -1), tuned.zp.float().reshape(len(weight), -1)
        weight = torch.where(weight == weights[f"{module}.weight"], tuned.weight.detach().float(), weight)
        layer.pack(_linear(_on_grid(weight, scale, zero)), scale, zero, device="cpu")
        return {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales")}

    def decode(parts: Tensors, shape: torch.Size) -> torch.Tensor:
        layer = layer_for(shape)
        layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        return layer(torch.eye(shape[1])).T

    config = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "checkpoint_format": "gptq_v2"}
    yield Quantiser("auto-round", {"quantization_config": config}, weights, pack, decode, "qweight")
