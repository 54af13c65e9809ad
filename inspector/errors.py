"""Every failure a user can meet. Each message gives the cause and the way out."""


class InspectorError(Exception):
    """Base of all errors that the library raises on purpose."""


class SourceError(InspectorError):
    """The address does not lead to a readable file, folder or repo."""


class NotFoundError(SourceError):
    """The repo or file is missing, or private."""


class MissingFileError(NotFoundError):
    """The checkpoint names a file that its folder or repo does not have."""


class ChangedError(SourceError):
    """A file was saved again or deleted after it was opened. Opening the checkpoint again is the way out."""


class GatedError(SourceError):
    """The repo's owner has to grant access first."""


class RevisionError(SourceError):
    """The repo has no such branch, tag or commit."""


class TokenError(SourceError):
    """The Hub token is malformed or was rejected."""


class CredentialsError(SourceError):
    """A bucket's credentials are missing or were rejected, or do not give access."""


class RateLimitError(SourceError):
    """The server refuses further requests for now."""


class NetworkError(SourceError):
    """The server cannot be reached, or keeps failing."""


class OfflineError(NetworkError):
    """The network is unavailable and the Hub's cache lacks the file."""


class NoWeightsError(SourceError):
    """The source holds no checkpoint."""


class AmbiguousSourceError(SourceError):
    """The source holds several checkpoints and none is the natural choice."""

    def __init__(self, message: str, choices: tuple[tuple[str, int | None], ...] = ()) -> None:
        super().__init__(message)
        self.choices = choices


class FormatError(InspectorError):
    """The bytes are not a checkpoint that can be read."""


class LimitError(InspectorError):
    """The input is past a stated limit."""


class TensorNotFoundError(InspectorError, KeyError):
    """No tensor has that name. A KeyError too, as a mapping must raise."""

    def __str__(self) -> str:
        return str(self.args[0])


class SliceError(InspectorError, IndexError):
    """The slice is malformed or does not fit the tensor."""


class OutputError(InspectorError):
    """The result cannot be written where it was asked for."""


class UsageError(InspectorError):
    """An argument or setting makes no sense, or an optional package is missing."""


class CancelledError(InspectorError):
    """The job was stopped."""


class BudgetError(LimitError):
    """A read would go past the job's budget."""


class QuotaError(InspectorError):
    """A shared server will not do this much for one visitor."""


def is_damage(error: InspectorError) -> bool:
    """Whether the fault lies in the checkpoint's files. Only then may it be remembered, or become a finding."""
    return isinstance(error, FormatError | LimitError | MissingFileError) and not isinstance(error, BudgetError)
