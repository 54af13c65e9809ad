"""The child process of `hub_cache.download`: a request on stdin, JSON lines of progress and outcome on stdout."""

import json
import signal
import sys
from typing import Any

from huggingface_hub import hf_hub_download
from tqdm import tqdm


def _tell(**message: object) -> None:
    print(json.dumps(message), flush=True)


class _Relay(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})

    def update(self, n: float | None = 1) -> None:
        _tell(bytes=max(int(n or 0), 0))

    # Without these two, Xet makes a second bar of this class for the same bytes on the wire.
    def update_transfer(self, n: float | None = 1) -> None:
        pass

    def set_transfer_postfix_str(self, *arguments: Any, **options: Any) -> None:
        pass


def main() -> None:
    # Leaving by an exception lets the library remove its partial file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _tell(path=hf_hub_download(**json.loads(sys.stdin.readline()), tqdm_class=_Relay))
    except Exception as error:
        # The message itself may quote a signed URL.
        _tell(error=getattr(error, "strerror", None) or type(error).__name__)


if __name__ == "__main__":
    main()
