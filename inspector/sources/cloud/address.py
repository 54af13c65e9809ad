"""`s3://`, `gs://` and `az://` addresses. No error here quotes one, since a mistaken address may hold a secret."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from inspector.errors import SourceError

_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "abfss": "az"}
_BUCKET = re.compile(r"[\w$][\w.-]{0,254}", re.ASCII)
_WITH_ACCOUNT = re.compile(r"([\w$-]+)@([a-z0-9]{3,24})(?:\.(?:blob|dfs)\.core\.windows\.net)?", re.ASCII)
_VERSION = re.compile(r"\?(?:versionId|generation)=([^&/?]+)$", re.IGNORECASE)
_GSUTIL_VERSION = re.compile(r"#(\d{10,})$")
_STATE = re.compile(r"\?state=([0-9a-f]{16})$")
_QUERY = re.compile(r"\?.*=", re.DOTALL)


@dataclass(frozen=True)
class CloudAddress:
    cloud: str
    bucket: str
    key: str = ""
    version: str | None = None
    account: str | None = None
    """Azure's storage account, where the address names it."""
    state: str | None = None
    """Stands for the version of an S3 folder, or of a file together with those beside it."""

    def of(self, key: str, version: str | None = None) -> str:
        """The address of another key in the same bucket."""
        bucket = f"{self.bucket}@{self.account}" if self.account else self.bucket
        word = "generation" if self.cloud == "gs" else "versionId"
        return f"{self.cloud}://{bucket}/{key}".rstrip("/") + (f"?{word}={quote(version, safe=':')}" if version else "")


def is_cloud(text: str) -> bool:
    scheme, marked, _ = text.partition("://")
    return bool(marked) and scheme.lower() in _CLOUDS


def parse(text: str) -> CloudAddress:
    """A key is taken as it is written, as the clouds' own tools take it: `%20` is three characters."""
    scheme, _, rest = text.partition("://")
    cloud, version, account, state = _CLOUDS[scheme.lower()], None, None, None
    if cloud == "s3" and (pinned := _STATE.search(rest)):
        rest, state = rest[: pinned.start()], pinned[1]
    elif pinned := _VERSION.search(rest) or (_GSUTIL_VERSION.search(rest) if cloud == "gs" else None):
        rest, version = rest[: pinned.start()], unquote(pinned[1])
    bucket, _, key = rest.partition("/")
    if cloud == "az" and (named := _WITH_ACCOUNT.fullmatch(bucket)):
        bucket, account = named.groups()
    if _QUERY.search(rest) or not _BUCKET.fullmatch(bucket):
        raise SourceError(
            f"That address is malformed. Write it as {cloud}://BUCKET/PATH, with nothing after it but a version. "
            "Keys and signatures belong in the environment."
        )
    key = key.strip("/")
    if key and ({"", ".", ".."} & set(key.split("/")) or re.search(r"[\x00-\x1f\x7f]", key)):
        raise SourceError("A path in a bucket cannot hold `//`, `.`, `..` or control characters. Check the address.")
    if version and not key:
        raise SourceError("Only a file has versions. Name the file, or leave out the version.")
    return CloudAddress(cloud, bucket, key, version, account, state)
