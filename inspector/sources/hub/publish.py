"""Commit a report to the user's own dataset repo."""

import re

from inspector.core.job import Job
from inspector.errors import NetworkError, OfflineError, SourceError, TokenError, UsageError


def check(dataset: str, token: str | None) -> None:
    """Fail before the report is made."""
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", dataset, re.ASCII) or ".." in dataset:
        raise UsageError(f"`{dataset}` is not the name of a dataset repo. Write it as OWNER/DATASET.")
    if not token:
        raise TokenError("Pushing a report needs your own Hub token, with write access. Sign in first.")


def push(content: bytes, name: str, dataset: str, token: str | None, endpoint: str, job: Job) -> str:
    """Returns the commit's URL. A dataset that does not exist yet is created private."""
    import httpx2
    from huggingface_hub import HfApi, errors

    check(dataset, token)
    api = HfApi(endpoint=endpoint, token=token)

    def upload() -> str:
        commit = api.upload_file(
            path_or_fileobj=content,
            path_in_repo=name,
            repo_id=dataset,
            repo_type="dataset",
            commit_message=f"Add {name}",
        )
        return str(commit.commit_url)

    try:
        with job.phase(f"Pushing {name} to {dataset}"):
            try:
                return upload()
            except errors.RepositoryNotFoundError:
                api.create_repo(dataset, repo_type="dataset", private=True, exist_ok=True)
                return upload()
    except errors.OfflineModeIsEnabled:
        raise OfflineError("Offline mode is on (HF_HUB_OFFLINE). Unset it to push the report.") from None
    except errors.HfHubHTTPError as error:
        raise SourceError(
            f"The Hub refused the push to {dataset} (HTTP {error.response.status_code}). "
            "Check that the dataset is yours, and that your token may write."
        ) from None
    except errors.HFValidationError:
        raise UsageError(f"`{dataset}` is not a valid repo name. Write it as OWNER/DATASET.") from None
    except httpx2.TransportError:
        raise NetworkError("The Hub is out of reach, so the report was not pushed. Try again later.") from None
