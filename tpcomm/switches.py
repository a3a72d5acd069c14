"""Reads the environment variables that turn something on or off."""

import os


def switched_on(variable: str, default: bool = False) -> bool:
    """Any value but 0 and false is on. An empty variable counts as one that is not set."""
    value = os.environ.get(variable, "").lower()
    return value not in ("0", "false") if value else default
