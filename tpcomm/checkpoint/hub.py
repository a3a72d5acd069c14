"""Downloads a model's files from the Hugging Face Hub."""

import logging
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

_TOO_MANY_REQUESTS = 429
_PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try, unless the hub asks for another
_LONGEST_PAUSE = 60


def download(name: str, revision: str | None, patterns: list[str], may_lack: bool = False) -> Path:
    """The cache's folder for a model, with its files that match `patterns`.

    A hub that limits the rate, as the ranks of a large job can make it, is asked again.

    Args:
        name: The model's name on the hub.
        revision: A branch, tag or commit.
        patterns: Globs of file names.
        may_lack: Whether a cached folder without some of the files will do when the hub cannot be
            reached. Another program may have fetched only those that it reads.

    Raises:
        OSError: With the hub's own explanation and advice, on one line.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the hub's HTTP client has error types of its own
            refusal = _rate_limit(error)
            if refusal is not None and (pause := next(pauses, None)) is not None:
                if (asked := refusal.headers.get("Retry-After", "")).isdecimal():
                    pause = min(int(asked), _LONGEST_PAUSE)
                logging.getLogger(__name__).warning(
                    "the Hugging Face Hub has had too many requests: trying again in %d s", pause
                )
                time.sleep(pause)
            elif may_lack and (cached := getattr(error, "snapshot_path", None)):
                return Path(cached)
            else:
                what = "" if may_lack else f"its {patterns[0]} "
                raise OSError(
                    f"{name!r} is not a folder, and {what}cannot be fetched from the Hugging Face "
                    f"Hub{f' at revision {revision!r}' if revision else ''}: "
                    f"{' '.join(str(error).split())}"
                ) from error


def _rate_limit(error: BaseException | None) -> Any:
    """The response with status 429 behind `error`, or None."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) == _TOO_MANY_REQUESTS:
            return response
        error = error.__cause__
    return None
