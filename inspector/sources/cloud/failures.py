"""obstore's failures in our words. Its own messages quote URLs and replies, which may hold a signature or a key."""

import re
from dataclasses import dataclass

from obstore import exceptions

from inspector.errors import (
    ChangedError,
    CredentialsError,
    NetworkError,
    NotFoundError,
    RateLimitError,
    SourceError,
)
from inspector.sources.http.client import RetryError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,50})</Code>")
_STATUSES = {
    FileNotFoundError: 404,
    exceptions.NotFoundError: 404,
    exceptions.PreconditionError: 412,
    exceptions.PermissionDeniedError: 403,
    exceptions.UnauthenticatedError: 401,
}
_BAD_CREDENTIALS = re.compile("Token|AccessKey|Signature|Authentication")


@dataclass(frozen=True)
class Failure:
    """All that is kept of an exception."""

    status: int | None
    code: str | None
    trouble: str | None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        text = str(error)
        status, code = _STATUS.search(text), _CODE.search(text)
        return cls(int(status[1]) if status else _STATUSES.get(type(error)), code and code[1], _trouble(error, text))

    @property
    def may_be_region(self) -> bool:
        return self.status in (301, 400) or self.trouble == "region"


def _trouble(error: Exception, text: str) -> str | None:
    if isinstance(error, exceptions.InvalidPathError):
        return "name"
    # Without the URL and the key, whose words prove nothing.
    text = re.sub(r'https?://\S+|path: ".*"|location \S+', "", text)
    signs = {
        "login": "TokenRequest|TokenResponse|token request|AzureCli|PyErr|InvalidAccessKey \\{",
        "region": "BareRedirect",
        "certificate": "InvalidCertificate",
        "silence": "TimedOut|kind: Timeout",
        "range": "NotPartial|UnexpectedRange",
        "reply": "InvalidListResponse|InvalidXMLResponse|Missing(Etag|LastModified|ContentLength)",
    }
    return next((name for name, sign in signs.items() if re.search(sign, text)), None)


@dataclass(frozen=True)
class Explainer:
    bucket: str
    server: str
    login: str | None
    how_to_sign_in: str
    anonymous: str

    def error(self, failure: Failure, address: str) -> SourceError | RetryError:
        status, code, trouble = failure.status, failure.code, failure.trouble
        said = f" ({code})" if code else f" (HTTP {status})" if status else ""
        if trouble == "login":
            return RetryError(
                CredentialsError(f"Signing in with the {self.login} failed{said}. {self.how_to_sign_in}"), silent=True
            )
        if status == 429 or code in ("SlowDown", "ServerBusy"):
            return RetryError(RateLimitError(f"{self.server} is limiting requests{said}. Try again in a few minutes."))
        if status and (status >= 500 or status == 408):
            return RetryError(NetworkError(f"{self.server} is failing with HTTP {status}. Try again later."))
        if code in ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName"):
            return NotFoundError(f"There is no bucket {self.bucket} at {self.server}. Check its name and the endpoint.")
        if code in ("InvalidObjectState", "BlobArchived"):
            return SourceError(f"{address} is archived{said}. Restore it first.")
        if status in (401, 403) or _BAD_CREDENTIALS.search(code or ""):
            return self._denied(address, code, said)
        if status == 404:
            hint = "Check the path." if self.login else f"If it is private, sign in. {self.how_to_sign_in}"
            return NotFoundError(f"There is no file or folder at {address}. {hint}")
        if status in (412, 416):
            return changed(address)
        if trouble == "region" or code == "AuthorizationHeaderMalformed":
            return SourceError(f"{self.bucket} is in another region. Set AWS_REGION to it.")
        if status:
            return SourceError(
                f"{self.server} refuses the request for {address}{said}. Check the address and endpoint."
            )
        return self._unanswered(trouble, address)

    def _denied(self, address: str, code: str | None, said: str) -> CredentialsError:
        if not self.login:
            return CredentialsError(f"{address} is not public, and no credentials are in use. {self.how_to_sign_in}")
        if code == "RequestTimeTooSkewed":
            return CredentialsError(f"{self.server} refuses the request because this machine's clock is wrong. Set it.")
        if _BAD_CREDENTIALS.search(code or ""):
            return CredentialsError(
                f"{self.server} rejects the {self.login}{said}. {self.how_to_sign_in} "
                f"For a public bucket, set {self.anonymous}=true."
            )
        return CredentialsError(
            f"Access to {address} is denied to the {self.login}{said}. "
            "Check the path, and that they may list the bucket and read its files."
        )

    def _unanswered(self, trouble: str | None, address: str) -> SourceError | RetryError:
        if trouble == "name":
            return SourceError(
                f"A name under {address} holds `//`, `..` or a control character. Name a folder without."
            )
        if trouble in ("range", "reply"):
            return NetworkError(f"{self.server} does not answer as an object store does. Check the endpoint and proxy.")
        problems = {"certificate": "failed because its certificate is not trusted", "silence": "timed out"}
        problem = problems.get(trouble or "", "failed")
        message = f"The connection to {self.server} {problem}. Check the network, proxy and endpoint, then try again."
        return RetryError(NetworkError(message), silent=trouble in problems)


def changed(address: str) -> ChangedError:
    return ChangedError(f"{address} has been overwritten or deleted since it was opened. Open it again.")
