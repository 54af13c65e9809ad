"""Records what goes into and comes out of every module of a torch model."""

import functools
import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from inspector.core import names
from inspector.core.atomic import atomic_write

FILE = "activations.safetensors"
VERSION = "1"
_ROPE = "apply_rotary_pos_emb"


def _tensors_in(value: Any) -> Iterator[Any]:
    import torch

    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


class Recorder:
    """A context manager. `tensors` fills in execution order; on exit every hook and patch is gone, after an error too.

    Names are `MODULE.input` and `MODULE.output`, and for attention `MODULE.q_before_rope`, `MODULE.k_after_rope` and
    so on. A module that runs again adds `#2`. `on_tensor` is told of each one as it is recorded.
    """

    def __init__(
        self, module: Any, pattern: str | None = None, on_tensor: Callable[[str, Any], None] | None = None
    ) -> None:
        self.tensors: dict[str, Any] = {}
        self._module = module
        self._pattern = pattern
        self._on_tensor = on_tensor
        self._running = threading.local()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            homes = set()
            for name, module in self._module.named_modules():
                before, after = functools.partial(self._before, name), functools.partial(self._after, name)
                undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
                undo.callback(module.register_forward_hook(after, always_call=True).remove)
                homes.add(sys.modules.get(type(module).__module__))
            # RoPE is a plain function in transformers' model files, so no hook can see it.
            for home in (home for home in homes if callable(getattr(home, _ROPE, None))):
                undo.callback(setattr, home, _ROPE, getattr(home, _ROPE))
                setattr(home, _ROPE, self._watching(getattr(home, _ROPE)))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def save(self, folder: str | Path, *, force: bool = False, **about: str) -> Path:
        """Write `activations.safetensors` into `folder`, with `about` in its metadata."""
        from safetensors.torch import save

        path, config = Path(folder) / FILE, getattr(self._module, "config", None)
        metadata = {"trace_version": VERSION, "order": json.dumps(list(self.tensors)), **about}
        config = getattr(config, "text_config", None) or config
        for key in ("model_type", "num_attention_heads", "num_key_value_heads", "transformers_version"):
            if (value := getattr(config, key, None)) is not None:
                metadata.setdefault(key, str(value))
        with atomic_write(path, force=force) as file:
            file.write(save(self.tensors, metadata))
        return path

    @property
    def _stack(self) -> list[str]:
        stack: list[str] = self._running.__dict__.setdefault("stack", [])
        return stack

    def _before(self, name: str, module: Any, arguments: Any, keywords: Mapping[str, Any]) -> None:
        self._stack.append(name)
        main = [keywords[key] for key in ("hidden_states", "input_ids", "x") if key in keywords]
        self._keep(name, "input", next(_tensors_in([arguments, main, keywords]), None))

    def _after(self, name: str, module: Any, arguments: Any, output: Any) -> None:
        del self._stack[-1:]
        for number, tensor in enumerate(_tensors_in(output)):
            self._keep(name, f"output_{number}" if number else "output", tensor)

    def _watching(self, rotate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(rotate)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            rotated = rotate(*arguments, **keywords)
            if self._stack:
                # Some models rotate Q and K in one call, others one at a time.
                both = isinstance(rotated, tuple)
                for when, tensors in (("before", [arguments, keywords]), ("after", rotated)):
                    seen = f"{self._stack[-1]}.q_{when}_rope" in self.tensors
                    for kind, tensor in zip("qk" if both else "k" if seen else "q", _tensors_in(tensors), strict=False):
                        self._keep(self._stack[-1], f"{kind}_{when}_rope", tensor)
            return rotated

        return watched

    def _keep(self, module: str, what: str, tensor: Any) -> None:
        name = base = f"{module}.{what}" if module else what
        if tensor is None or not names.matching([name], self._pattern):
            return
        repeat = 1
        while name in self.tensors:
            repeat += 1
            name = f"{base}#{repeat}"
        # A copy, since the next module may work in place.
        self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if self._on_tensor:
            self._on_tensor(name, self.tensors[name])
