"""Writes tests/data/trainers.tar.xz with Keras, Flax and Orbax: `python tests/formats/make_trainers.py`.

It needs keras, flax, optax, orbax-checkpoint and torch. Beside each file, `expected/NAME.npz` has the values that its
library held. The ports come from `original.safetensors`, and are written only if they give torch's outputs.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from flax import serialization, traverse_util
from flax.training.train_state import TrainState
from safetensors.torch import save_file

WIDTH, HEADS, LAYERS, TOKENS, LENGTH = 12, 3, 2, 20, 4
HEAD = WIDTH // HEADS


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = torch.nn.Linear(WIDTH, 16), torch.nn.Linear(16, WIDTH)

    def forward(self, x):
        parts = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each(self.norm(x)).unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for each in parts)
        x = x + self.o_proj(torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(TOKENS, WIDTH)
        self.conv = torch.nn.Conv2d(2, WIDTH, 3)
        self.bn = torch.nn.BatchNorm2d(WIDTH)
        self.depthwise = torch.nn.Conv2d(WIDTH, WIDTH, 3, groups=WIDTH, bias=False)
        self.layers = torch.nn.Sequential(*(TorchBlock() for _ in range(LAYERS)))
        self.head = torch.nn.Linear(WIDTH, 5)

    def forward(self, ids, image):
        seen = self.depthwise(self.bn(self.conv(image.permute(0, 3, 1, 2)))).flatten(2).transpose(1, 2)
        return self.head(self.layers(self.embed(ids) + seen))


class FlaxBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = x + linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm(1e-5)(x))
        hidden = linen.relu(linen.Dense(16)(x))
        return x + linen.Dense(WIDTH)(hidden)


class FlaxModel(linen.Module):
    @linen.compact
    def __call__(self, ids, image):
        seen = linen.Conv(WIDTH, (3, 3), padding="VALID")(image)
        seen = linen.BatchNorm(use_running_average=True)(seen)
        seen = linen.Conv(WIDTH, (3, 3), padding="VALID", feature_group_count=WIDTH, use_bias=False)(seen)
        x = linen.Embed(TOKENS, WIDTH)(ids) + seen.reshape(-1, LENGTH, WIDTH)
        for _ in range(LAYERS):
            x = FlaxBlock()(x)
        return linen.Dense(5)(x)


def dense(weights, name, kernel=None, bias=(-1,)):
    turned = weights[f"{name}.weight"].T
    return {"kernel": turned.reshape(kernel or turned.shape), "bias": weights[f"{name}.bias"].reshape(bias)}


def attention(weights, block):
    names = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
    parts = {role: dense(weights, f"{block}.{own}", (WIDTH, HEADS, HEAD), (HEADS, HEAD)) for role, own in names.items()}
    return parts | {"out": dense(weights, f"{block}.o_proj", (HEADS, HEAD, WIDTH))}


def flax_port(w):
    params = {
        "Embed_0": {"embedding": w["embed.weight"]},
        "Conv_0": {"kernel": w["conv.weight"].transpose(2, 3, 1, 0), "bias": w["conv.bias"]},
        "BatchNorm_0": {"scale": w["bn.weight"], "bias": w["bn.bias"]},
        "Conv_1": {"kernel": w["depthwise.weight"].transpose(2, 3, 1, 0)},
        "Dense_0": dense(w, "head"),
    }
    for layer in range(LAYERS):
        block = f"layers.{layer}"
        params[f"FlaxBlock_{layer}"] = {
            "LayerNorm_0": {"scale": w[f"{block}.norm.weight"], "bias": w[f"{block}.norm.bias"]},
            "MultiHeadDotProductAttention_0": attention(w, block),
            "Dense_0": dense(w, f"{block}.up"),
            "Dense_1": dense(w, f"{block}.down"),
        }
    statistics = {"BatchNorm_0": {"mean": w["bn.running_mean"], "var": w["bn.running_var"]}}
    return jax.tree.map(jnp.asarray, {"params": params, "batch_stats": statistics})


def keras_port(w):
    layers, loads = keras.layers, []

    def loaded(layer, *values):
        loads.append((layer, values))
        return layer

    ids, image = keras.Input((LENGTH,), dtype="int32"), keras.Input((6, 6, 2))
    seen = loaded(layers.Conv2D(WIDTH, 3), w["conv.weight"].transpose(2, 3, 1, 0), w["conv.bias"])(image)
    norm = (w[f"bn.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
    seen = loaded(layers.BatchNormalization(epsilon=1e-5), *norm)(seen)
    seen = loaded(layers.DepthwiseConv2D(3, use_bias=False), w["depthwise.weight"].transpose(2, 3, 0, 1))(seen)
    x = loaded(layers.Embedding(TOKENS, WIDTH), w["embed.weight"])(ids) + layers.Reshape((LENGTH, WIDTH))(seen)
    for block in (f"layers.{layer}" for layer in range(LAYERS)):
        normed = loaded(layers.LayerNormalization(epsilon=1e-5), w[f"{block}.norm.weight"], w[f"{block}.norm.bias"])(x)
        values = (value for part in attention(w, block).values() for value in part.values())
        x = x + loaded(layers.MultiHeadAttention(HEADS, HEAD), *values)(normed, normed)
        hidden = loaded(layers.Dense(16, "relu"), *dense(w, f"{block}.up").values())(x)
        x = x + loaded(layers.Dense(WIDTH), *dense(w, f"{block}.down").values())(hidden)
    model = keras.Model([ids, image], loaded(layers.Dense(5), *dense(w, "head").values())(x))
    for layer, values in loads:
        layer.set_weights(values)
    return model


def expect(folder, name, arrays):
    (folder / "expected").mkdir(exist_ok=True)
    np.savez(folder / "expected" / name, **{key: np.asarray(each).astype(np.float64) for key, each in arrays.items()})


def flat(tree):
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(tree), sep=".")
    return {name: value for name, value in leaves.items() if value is not None}


def write_keras(folder, model):
    model.save(folder / "port.keras")
    model.save_weights(folder / "port.weights.h5")
    model.save(folder / "legacy.h5")
    (folder / "sharded").mkdir()
    model.save_weights(folder / "sharded/port.weights.json", max_shard_size=5e-6)
    expect(folder, "keras", {each.path.replace("/", "."): each.numpy() for each in model.weights})

    rng = np.random.default_rng(0)
    small = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, name="fc"), keras.layers.Dense(2, name="out")])
    small.compile("adam", "mse")
    small.fit(rng.normal(size=(16, 6)), rng.normal(size=(16, 2)), batch_size=4, verbose=0)
    small.save(folder / "trained.keras")
    small.save(folder / "trained.h5")
    expect(folder, "keras_trained", {each.path: each.numpy() for each in (*small.weights, *small.optimizer.variables)})
    half = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, dtype="bfloat16")])
    half.save_weights(folder / "bfloat16.weights.h5")
    expect(folder, "keras_bfloat16", {"kernel": half.weights[0].numpy()})


def write_flax(folder, variables, inputs):
    (folder / "port.msgpack").write_bytes(serialization.to_bytes(variables))
    expect(folder, "flax", flat(variables))

    def loss(params):
        return jnp.square(FlaxModel().apply({**variables, "params": params}, *inputs)).mean()

    state, gradient = TrainState.create(apply_fn=None, params=variables["params"], tx=optax.adamw(1e-3)), jax.grad(loss)
    step = jax.jit(lambda state: state.apply_gradients(grads=gradient(state.params)))
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder / "run", options=options) as manager:
        for _ in range(4):
            state = step(state)
        manager.save(4, args=ocp.args.StandardSave(state))
    (folder / "checkpoint_4").write_bytes(serialization.to_bytes(state))
    expect(folder, "trained", flat(state))

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    values = jax.random.normal(jax.random.key(0), (16, 12))
    spread = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x", "y"))
    kinds = {
        "spread": jax.device_put(values, spread),
        "half": jax.device_put(values.astype(jnp.bfloat16), spread),
        "zeros": jax.device_put(jnp.zeros((4, 4)), spread),
        "stack": [jnp.arange(5, dtype=jnp.int8), np.arange(24.0).reshape(2, 3, 4)],
        "flag": jnp.array([True, False]),
        "count": 7,
    }
    expect(folder, "kinds", flat(kinds))
    for ocdbt in (True, False):
        for zarr3 in (True, False):
            name = f"kinds_{'ocdbt' if ocdbt else 'files'}_zarr{2 + zarr3}"
            ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)).save(folder / name, kinds)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "port_orbax", variables)
    serialization.MAX_CHUNK_SIZE = 200
    (folder / "kinds.msgpack").write_bytes(serialization.to_bytes(jax.device_get(kinds)))


def main(target):
    torch.manual_seed(0)
    original = TorchModel().eval()
    for name, value in original.state_dict().items():
        if "norm" in name or ("bn" in name and value.ndim):
            value.uniform_(0.5, 1.5)
    weights = {name: value.numpy() for name, value in original.state_dict().items()}
    inputs = torch.randint(TOKENS, (3, LENGTH)), torch.randn(3, 6, 6, 2)
    wanted, inputs = original(*inputs).detach().numpy(), [each.numpy() for each in inputs]
    variables, model = flax_port(weights), keras_port(weights)
    np.testing.assert_allclose(FlaxModel().apply(variables, *inputs), wanted, atol=1e-4)
    np.testing.assert_allclose(model(inputs), wanted, atol=1e-4)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_file(original.state_dict(), folder / "original.safetensors")
        write_keras(folder, model)
        write_flax(folder, variables, inputs)
        with tarfile.open(target, "w:xz") as archive:
            for path in sorted(folder.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "data/trainers.tar.xz")
