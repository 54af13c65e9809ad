"""Making generation stop at one more token."""

from inspector.core.mends import Mend
from inspector.models import anatomy
from inspector.models.text.tokenizer import Tokenizer
from inspector.operations.check.subject import Subject

_GENERATION = "generation_config.json"
_FURTHER_STOPS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


def adding(subject: Subject, tokenizer: Tokenizer, token: int) -> Mend | None:
    """Every token that stops it now still does. None if there is no place for another, or the model lacks this one."""
    tables = (info.shape[0] for name, info in subject.tensors.items() if info.shape and anatomy.is_embedding(name))
    if token >= max(tables, default=token + 1):
        return None
    files = subject.files
    if tokenizer.consumer == "llama.cpp":
        free = [key for key in _FURTHER_STOPS if key not in files.manifests[0].metadata]
        return Mend("set", keys=((free[0],),), value=token) if free else None
    if subject.document(_GENERATION):
        given = tokenizer.claimed_ids[_GENERATION]["eos_token"]
    elif files.source.has(files.beside(_GENERATION), subject.checkpoint.job):
        return None
    else:
        # Some classes of config take only one id, so the list goes into a generation config.
        given = tokenizer.claimed_ids["config.json"]["eos_token"]
    return Mend("set", _GENERATION, (("eos_token_id",),), (*given, token))
