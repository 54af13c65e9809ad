"""Runs a transformers model on a prompt in float32, and saves what llama.cpp's own scripts expect."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import optional
from inspector.core.atomic import atomic_write, refuse_existing
from inspector.core.job import Job
from inspector.errors import SourceError, UsageError
from inspector.models.transformers_version import outdated
from inspector.operations.trace.provenance import Borrowing
from inspector.operations.trace.recorder import FILE, Recorder
from inspector.operations.trace.weights import Borrowed, borrow
from inspector.sources import address
from inspector.sources.access import Access


@dataclass(frozen=True)
class Recording:
    model: str
    files: tuple[Path, ...]
    tokens: tuple[int, ...]
    activations: int
    weights: Borrowing | None = None


@dataclass(frozen=True)
class Request:
    """Either `prompt` or `tokens` is given. With `weights`, the model runs on that checkpoint's real values."""

    model: str
    folder: Path
    prompt: str | None = None
    tokens: Sequence[int] | None = None
    embeddings: bool = False
    pattern: str | None = None
    trust_remote_code: bool = False
    force: bool = False
    weights: str | None = None


def record(request: Request, job: Job, on_tensor: Callable[[str, Any], None] | None = None) -> Recording:
    if (request.prompt is None) == (request.tokens is None):
        raise UsageError("Give either --prompt TEXT or --tokens 1,2,3.")
    transformers = optional.require("transformers", None, "Recording a trace")
    where, options = _location(request.model)
    options["trust_remote_code"] = request.trust_remote_code
    stem = f"pytorch-{os.path.basename(where)}{'-embeddings' * request.embeddings}"
    paths = [
        request.folder / name
        for name in (f"{stem}.bin", f"{stem}.txt", f"{stem}-tokens.bin", f"{stem}-prompt.txt", FILE)
    ]
    for path in paths:
        refuse_existing(path, request.force)
    declared, borrowed = None, None
    if request.weights is not None:
        borrowed = borrow(*(Checkpoint.open(each, Access(), job) for each in (request.model, request.weights)))
    try:
        with job.phase(f"Loading {request.model}"):
            declared = transformers.PretrainedConfig.get_config_dict(where, **options)[0].get("transformers_version")
            model, tokens = _load(transformers, where, options, request, borrowed)
        with job.phase(f"Running {len(tokens)} tokens"):
            recorder, output = _run(model, tokens, request, on_tensor)
    except UsageError:
        raise
    except Exception as error:  # Loading and running someone's model can fail in any way at all.
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in cause or "custom code" in cause:
            cause = "it brings its own code, which stays off. If you trust it, pass --trust-remote-code"
        raise SourceError(
            f"transformers cannot run {request.model}: {cause}. {outdated(declared, transformers.__version__)}".strip()
        ) from error
    if not recorder.tensors:
        raise UsageError(f"No module matches `{request.pattern}`. Try a pattern such as '*.mlp.*'.")
    contents = (
        output.astype("<f4").tobytes(),
        "".join(f"{index}: {value:.6f}\n" for index, value in enumerate(output.tolist())).encode(),
        np.array(tokens, "<i4").tobytes(),
        f"prompt: {request.prompt or ''}\nn_tokens: {len(tokens)}\ntoken ids: {', '.join(map(str, tokens))}\n".encode(
            errors="replace"
        ),
    )
    about = {"transformers_version": declared or "", "recorded_with": transformers.__version__}
    borrowing = borrowed.borrowing if borrowed else None
    about |= borrowing.metadata() if borrowing else {}
    recorder.save(request.folder, force=request.force, **about)
    for path, content in zip(paths, contents, strict=False):
        with atomic_write(path, force=request.force) as file:
            file.write(content)
    return Recording(request.model, tuple(paths), tuple(tokens), len(recorder.tensors), borrowing)


def _location(model: str) -> tuple[str, dict[str, Any]]:
    where = address.parse(model, endpoint=Access().endpoint, public=False)
    if isinstance(where, address.HubAddress) and where.kind == "model" and not where.quant:
        return where.repo, {"revision": where.revision or "main", "subfolder": where.path}
    if isinstance(where, Path) and where.is_dir():
        return os.path.abspath(where), {}
    raise UsageError(f"{model} cannot be run. Name a transformers model: a Hub repo, or a folder with its config.")


def _load(
    transformers: Any, where: str, options: dict[str, Any], request: Request, borrowed: Borrowed | None
) -> tuple[Any, list[int]]:
    import torch

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(where, **options)
    kind = transformers.AutoModel if request.embeddings else _generator(transformers, config)
    if borrowed:
        model, loading = _with_weights(kind, config, borrowed, options)
    else:
        model, loading = kind.from_pretrained(where, dtype=torch.float32, output_loading_info=True, **options)
    if missing := sorted(name for name in loading["missing_keys"] if "pooler" not in name):
        raise UsageError(
            f"{request.model} lacks {missing[0]}, which would run with random values. "
            "For an encoder, pass --embeddings."
        )
    tokens = (
        list(request.tokens or ())
        if request.prompt is None
        else transformers.AutoTokenizer.from_pretrained(where, **options)(request.prompt)["input_ids"]
    )
    vocabulary = model.get_input_embeddings().num_embeddings
    if not tokens or not all(0 <= token < vocabulary for token in tokens):
        raise UsageError(f"The input needs at least one token, and ids from 0 to {vocabulary - 1}.")
    return model.eval(), tokens


def _generator(transformers: Any, config: Any) -> Any:
    """A vision-language model runs on text alone, as its GGUF does."""
    kind = type(config)
    if (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _with_weights(kind: Any, config: Any, borrowed: Borrowed, options: dict[str, Any]) -> tuple[Any, Any]:
    """The values go in under their stored names, so that transformers renames and stacks them as it does a file's."""
    import torch

    with torch.device("meta"):
        empty = kind.from_config(config, trust_remote_code=options["trust_remote_code"])
    stored = {name: torch.from_numpy(values) for name, values in borrowed.tensors.items()}
    model, loading = type(empty).from_pretrained(
        None, config=empty.config, state_dict=stored, dtype=torch.float32, output_loading_info=True
    )
    if borrowed.head is not None and (head := model.get_output_embeddings()) is not None:
        head.weight = torch.nn.Parameter(torch.from_numpy(borrowed.head))
    return model, loading


def _run(
    model: Any, tokens: list[int], request: Request, on_tensor: Callable[[str, Any], None] | None
) -> tuple[Recorder, Any]:
    import torch

    with torch.no_grad(), Recorder(model, request.pattern, on_tensor) as recorder:
        result = model(input_ids=torch.tensor([tokens]))
    return recorder, (result.last_hidden_state[0] if request.embeddings else result.logits[0, -1]).reshape(-1).numpy()
