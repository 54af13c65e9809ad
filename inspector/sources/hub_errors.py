"""The Hub's refusals, in words that give the way out."""

import httpx2

from inspector.errors import GatedError, NotFoundError, RateLimitError, RevisionError, SourceError, TokenError
from inspector.sources.address import HubAddress

_SIGN_IN = "sign in (in the app, with `hf auth login`, or with HF_TOKEN)"


def bad_token() -> TokenError:
    return TokenError(
        "The Hub rejected the token: it is invalid or has expired. "
        "Make a new one at https://huggingface.co/settings/tokens, or sign out and unset HF_TOKEN."
    )


def refusal(address: HubAddress, signed_in: bool, path: str | None, response: httpx2.Response) -> SourceError:
    repo, status = address.repo, response.status_code
    code, reason = response.headers.get("X-Error-Code"), response.headers.get("X-Error-Message", "")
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
    if path and code != "RepoNotFound":
        return NotFoundError(
            f"The Hub does not serve {path} of {repo} (HTTP {status}). Check the name and your access."
        )
    way_out = "that your token may read it" if signed_in else f"if it is private, {_SIGN_IN}"
    return NotFoundError(f"{repo} was not found on the Hub, or is private. Check the spelling, and {way_out}.")
