"""What was written to a folder of a versioned S3 bucket, and when. obstore cannot list versions, so botocore does."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from inspector.core.job import Job
from inspector.errors import SourceError
from inspector.sources.cloud import aws
from inspector.sources.cloud.connection import Place
from inspector.sources.cloud.stamps import Event, Stamp
from inspector.sources.cloud.unlogged import unlogged


class ListingError(OSError):
    """Worded as obstore words a failure, so that one reader serves both."""


@unlogged()
def history(bucket: str, place: Place, folder: str, deep: bool, limit: int, job: Job) -> list[Event]:
    """By key, with the oldest event first."""
    by_key: dict[str, list[dict[str, Any]]] = defaultdict(list)
    count = 0
    for page in _pages(bucket, place, folder, deep):
        job.check()
        for entry in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
            by_key[entry["Key"]].append(entry)
            count += 1
        if count > limit:
            raise SourceError(f"That folder has more than {limit:,} versions of files. Name one file and its version.")
    # A key's versions come newest first, and that order decides within one second.
    entries = [entry for key, each in by_key.items() if not key.endswith("/") for entry in reversed(each)]
    entries.sort(key=lambda entry: (entry["LastModified"], entry["IsLatest"]))
    return [(entry["Key"], _stamp(entry) if "Size" in entry else None) for entry in entries]


def _stamp(entry: dict[str, Any]) -> Stamp:
    return Stamp(entry["Size"], entry["ETag"].strip('"'), int(entry["LastModified"].timestamp()), entry["VersionId"])


def _pages(bucket: str, place: Place, folder: str, deep: bool) -> Iterator[Any]:
    from botocore import UNSIGNED, exceptions
    from botocore.config import Config
    from botocore.session import Session

    session = Session()
    endpoint, style = place.endpoint, "path"
    if endpoint and endpoint.endswith(f"/{bucket}"):
        endpoint = endpoint.removesuffix(f"/{bucket}")
    elif endpoint:
        endpoint, style = endpoint.replace(f"://{bucket}.", "://", 1), "virtual"
    try:
        config = Config(
            signature_version="s3v4" if aws.credentials_of(session) else UNSIGNED,
            s3={"addressing_style": style},
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            read_timeout=20,
        )
        client = session.create_client("s3", place.region, endpoint_url=endpoint, config=config)
        where = {"Bucket": bucket, "Prefix": f"{folder}/" if folder else ""} | ({} if deep else {"Delimiter": "/"})
        yield from client.get_paginator("list_object_versions").paginate(**where)
    except exceptions.ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        raise ListingError(f"status code: {status} <Code>{code}</Code>") from None
    except exceptions.BotoCoreError:
        raise ListingError from None
