"""The Hub's refusals, in words that give the way out."""

from inspector.core import words
from inspector.errors import GatedError, NotFoundError, RateLimitError, RevisionError, SourceError, TokenError
from inspector.sources.address import HubAddress
from inspector.sources.http.client import Reply

_SIGN_IN = "sign in (in the app, with `hf auth login`, or with HF_TOKEN)"


def bad_token() -> TokenError:
    return TokenError(
        "The Hub rejected the token: it is invalid or has expired. "
        "Make a new one at https://huggingface.co/settings/tokens, or sign out and unset HF_TOKEN."
    )


def refusal(address: HubAddress, signed_in: bool, path: str | None, reply: Reply) -> SourceError:
    repo, status = address.repo, reply.status
    code, reason = reply.headers.get("X-Error-Code"), reply.headers.get("X-Error-Message", "")
    if code == "GatedRepo":
        page = f"https://huggingface.co/{'' if address.kind == 'model' else address.kind + 's/'}{repo}"
        then = "with the account that you are signed in to" if signed_in else f"then {_SIGN_IN}"
        return GatedError(f"{repo} is gated. Request access at {page}, {then}.")
    if code == "RevisionNotFound":
        return RevisionError(
            f"{repo} has no revision `{address.revision or 'main'}`. "
            "Use one of its branches, tags or commits, or leave the revision out."
        )
    if code == "EgressLimitReached":
        return RateLimitError("The Hub's download limit for this account is reached. Try again later.")
    if reason == "Access to this resource is disabled.":
        return SourceError(f"The Hub has disabled {repo}. Look for another copy of the model.")
    if status == 401 and signed_in and ("Invalid credentials" in reason or code is None):
        return bad_token()
    if code != "RepoNotFound" and (path or status == 403):
        what = f"{path} of {repo}" if path else repo
        said = f" It says: {words.printable(reason[:300]).rstrip('. ')}." if reason else ""
        return NotFoundError(f"The Hub does not serve {what} (HTTP {status}).{said} Check your access, and try again.")
    way_out = "that your token may read it" if signed_in else f"if it is private, {_SIGN_IN}"
    return NotFoundError(f"{repo} was not found on the Hub, or is private. Check the spelling, and {way_out}.")
