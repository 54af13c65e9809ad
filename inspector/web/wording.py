"""The library's messages name flags and verbs of the command line. On the page they name its controls."""

from typing import Final

_PHRASES: Final = (
    ("List the names with `ls`.", "The Tensors tab lists the names."),
    ("Check it with `ls`.", "Check it against the names in the Tensors tab."),
    ("pair them with --rename OLD=NEW.", "pair them with OLD=NEW in the Renames box."),
    ("or pass --whole-shard.", "or tick “Download the whole shard”."),
    ("or use --raw.", "or choose “As stored”."),
    ("Use --raw,", "Choose “As stored”,"),
    ("See what is with `cache info`.", "The Storage tab lists what is."),
    ("sign in (in the app, with `hf auth login`, or with HF_TOKEN)", "press Sign in, at the top of the page"),
    ("or sign out and unset HF_TOKEN.", "and paste it under Sign in."),
    ("Check its weights with `diff`", "Check its weights in the Compare tab"),
    ("compare with --weights-only.", "tick “Weights only”."),
    ("give the base: --base ", "fill in the box for the base: "),
    ("`ls` says why.", "The Tensors tab says why."),
    ("Open it again.", "Try again, and it is read afresh."),
)


def for_the_page(html: str) -> str:
    for in_a_terminal, on_the_page in _PHRASES:
        html = html.replace(in_a_terminal, on_the_page)
    return html
