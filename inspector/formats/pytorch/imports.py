"""What the imports of a pickle mean: usual for tensors, unknown, or a way to run a stranger's code."""

import re
from collections.abc import Iterable

from inspector.core.manifest import Import

LONGEST_PATH = 300

_WEIGHTS_ONLY = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|set|complex)"
    r"|torch\.(nn\.parameter\.Parameter|serialization\._get_layout|Size|device|per_(tensor|channel)_\w+"
    r"|(cuda\.)?(sparse\.)?\w*(Tensor|Storage)|storage\.(Un)?[tT]ypedStorage|(b?float|b?complex|q?u?int|bits)\d\w*|bool"
    r"|_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2)"
)
# torch admits these once their modules are imported, which transformers sees to.
_ADMITTED_LATER = re.compile(
    r"torch\.(distributed\.(tensor|device_mesh)|nested|_dynamo\.decorators)\..+"
    r"|torchao(\.[a-z]\w*)+\.[A-Z]\w+|torchao\.quantization\.quant_api\._\w+_quant\w*"
)
_ORDINARY = re.compile(
    r"torch\.(jit\._pickle\.\w+|_tensor\._rebuild_\w+)|builtins\.(bytes|frozenset)|ml_dtypes\.\w+"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\.distributed\.(checkpoint\.(metadata|filesystem|planner)|_?tensor(\.(api|_dtensor_spec|placement_types))?"
    r"|_shard(\.[a-z_]+)+|device_mesh|_mesh_layout)\._?[A-Z]\w+|pathlib(\._local)?\.(Posix|Windows)Path"
)
_DANGEROUS = re.compile(
    r"(os|posix|nt|subprocess|posixsubprocess|socket|runpy|importlib|frozen_importlib(_external)?|imp|zipimport|sys|pty"
    r"|shutil|ctypes|marshal|c?[pP]ickle|webbrowser|popen2|pdb|bdb|timeit|cProfile|pydoc|pip|ensurepip|ftplib|smtplib"
    r"|urllib\.request|http\.client|requests\.api|asyncio\.(subprocess|unix_events)|torch\.hub)\.."
    r"|(builtins\.(eval|exec|execfile|compile|open|breakpoint|globals|locals|vars)|io\.(open|FileIO)|types\.CodeType"
    r"|code\.(interact|Interactive\w+)|c?[pP]rofile\.run(ctx)?|commands\.get(status)?output|pkgutil\.resolve_name"
    r"|(torch(\.serialization)?|numpy|dill(\._dill)?|joblib(\.numpy_pickle)?)\.loads?|dill\._dill\._import_module"
    r"|numpy\.testing\._private\.utils\.runstring|torch\.utils\.collect_env\.run)(\.|$)"
)
_DANGEROUS_ANYWHERE = {"__globals__", "__builtins__", "__subclasses__", "__import__", "__loader__"}
_DANGEROUS_ANYWHERE |= {"import_module", "Popen", "popen", "check_output", "check_call"}
_PLAIN_DATA = {"os.stat_result", "os.terminal_size", "posix.stat_result", "posix.uname_result", "os.PathLike"}
_PLAIN_DATA |= {"socket.AddressFamily", "socket.SocketKind", "subprocess.CompletedProcess"}


def _path(found: Import) -> str:
    """Protocol 2 writes Python 2's name for the built-ins."""
    return f"builtins.{found.name}" if found.module == "__builtin__" else found.path


def passes_weights_only(found: Import) -> bool:
    """`torch.load(weights_only=True)` lets it through."""
    return bool(_WEIGHTS_ONLY.fullmatch(_path(found)) or _ADMITTED_LATER.fullmatch(found.path))


def is_ordinary(found: Import) -> bool:
    return bool(_WEIGHTS_ONLY.fullmatch(_path(found)) or _ORDINARY.fullmatch(_path(found)))


def is_dangerous(found: Import) -> bool:
    """A dotted name may pass through any module that another has imported, as in `serialization.os.system`."""
    if found.path in _PLAIN_DATA:
        return False
    steps = found.name.split(".")
    paths = [_path(found), *(".".join(steps[start:]) for start in range(len(steps)))]
    return (
        len(found.path) > LONGEST_PATH
        or not _DANGEROUS_ANYWHERE.isdisjoint(steps)
        or any(_DANGEROUS.match(path.lstrip("_")) for path in paths)
    )


def dangerous(imports: Iterable[Import]) -> list[str]:
    return sorted({each.path for each in imports if is_dangerous(each)})
