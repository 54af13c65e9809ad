"""Keys under which the same tensor has the same name in both checkpoints."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from inspector.core.names import counters
from inspector.errors import UsageError
from inspector.models import families
from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import Tower

_ANYWHERE = re.compile(r"(^|(?<=\.))(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
_WRAPPERS = re.compile(r"^((module|state_dict|model_state_dict|model|base_model)\.)+")
_NATIVE = re.compile(r"layers\.\d+\.attention\.wq\.weight$")
_RENAMED_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}
_TEXT_MODEL = re.compile(r"(language|text)_model\.")
_RESPELLINGS = (
    (r"e_score_correction_bias$", "e_score_correction.bias"),
    (r"\.dt_bias$", ".dt_proj.bias"),
    (r"^layers\.(\d+)\.(eh_proj|enorm|hnorm|embed_tokens)\.", r"blk.\1.nextn.\2."),
    (r"^layers\.(\d+)\.shared_head\.", r"blk.\1.nextn.shared_head_"),
)


def parse_renames(rules: Iterable[str] | Mapping[str, str]) -> list[tuple[str, str]]:
    pairs = list(rules.items()) if isinstance(rules, Mapping) else [rule.split("=", 1) for rule in rules]
    if bad := [pair for pair in pairs if len(pair) != 2]:
        raise UsageError(f"Cannot read the rename `{bad[0][0]}`. Write it as OLD=NEW.")
    return [(old, new) for old, new in pairs]


def renamed(a: Collection[str], b: Collection[str], rules: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    """For each side, its names' new names. A rule applies to the side where it pairs more, A if that is even."""
    sides = [{name: name for name in a}, {name: name for name in b}]
    for old, new in rules:
        tried = [{name: key.replace(old, new) if old else new + key for name, key in side.items()} for side in sides]
        usable = [n for n in (0, 1) if tried[n] != sides[n] and len(set(tried[n].values())) == len(tried[n])]
        if not usable:
            raise UsageError(
                f"The rename {old}={new} changes no name, or gives two tensors one name. Check it with `ls`."
            )
        best = max(usable, key=lambda n: len({*map(plain, tried[n].values())} & {*map(plain, sides[1 - n].values())}))
        sides[best] = tried[best]
    return sides


def plain(name: str) -> str:
    """Without what wrappers add, and with one spelling for what has two."""
    name = _WRAPPERS.sub("", _ANYWHERE.sub("", name)).replace(".block_sparse_moe.", ".mlp.")
    stem, dot, last = name.rpartition(".")
    return stem + _RENAMED_ENDINGS.get(dot + last, dot + last)


def without(prefix: str, name: str) -> str:
    return plain(name.removeprefix(prefix))


def extra_prefix(longer: Collection[str], shorter: Collection[str]) -> tuple[int, str]:
    """The prefix, such as `bert.`, whose removal from `longer` pairs most names, and how many that is."""
    votes: Counter[str] = Counter()
    for name in longer:
        parts = name.split(".")
        for length in range(1, min(len(parts), 4)):
            if parts[length - 1].isdigit():
                break
            if plain(".".join(parts[length:])) in shorter:
                votes[".".join(parts[:length]) + "."] += 1
    best = max(votes, key=lambda prefix: (votes[prefix], -len(prefix)), default="")
    return votes[best], best


def is_native(names: Iterable[str]) -> bool:
    """Meta's and Mistral's own names, whose Q and K are in GGUF's order."""
    return any(map(_NATIVE.search, names))


def gguf_namer(architecture: str, names: Iterable[str], family: Family | None = None) -> Callable[[str], str | None]:
    """By the family's roles and renames, and otherwise by the `gguf` package's table."""
    family = family or families.of(architecture)
    lookup, renames = _table(architecture, names), (*family.renames, *_RESPELLINGS)

    def translate(name: str) -> str | None:
        if role := family.role_of(name):
            return role.gguf.replace("*", "{}").format(*counters(name)) + name[name.rindex(".") :]
        bare = _respelt(plain(_TEXT_MODEL.sub("", name)), renames)
        if bare.startswith(("blk.", "cls.output.")):
            return bare
        mixtral = f"model.{bare}".replace(".mlp.", ".block_sparse_moe.")
        return lookup(f"model.{bare}", bare, mixtral, bare.partition(".")[2])

    return translate


def mmproj_namer(tower: Tower, names: Iterable[str]) -> Callable[[str], str | None]:
    # The table numbers a projector's modules as it does layers.
    lookup = _table("clip", [*names, "mm.2"])

    def translate(name: str) -> str | None:
        bare = _respelt(plain(name), tower.renames)
        return bare if bare.startswith(("v.", "mm.")) else lookup(bare, f"model.{bare}")

    return translate


def _respelt(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _table(architecture: str, names: Iterable[str]) -> Callable[..., str | None]:
    """Gives the GGUF name of the first candidate that has one. It is made for as many layers as `names` have."""
    import gguf

    layers = 1 + max((layer for name in names for layer in counters(name)[:1]), default=0)
    known: dict[str, Any] = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.LLAMA), min(layers, 1024))

    def lookup(*candidates: str) -> str | None:
        return next(filter(None, (table.get_name(each, (".weight", ".bias")) for each in candidates)), None)

    return lookup
