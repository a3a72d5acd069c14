"""How ranks give up tpcomm's CUDA kernels together, when a rank cannot load or trust them."""

import logging
from collections.abc import Sequence

from tpcomm.bootstrap.group import Group


def first_obstacle(group: Group, problems: Sequence[str | None]) -> str | None:
    """The first of the ranks' `problems` that is not None, after its rank and host; else None."""
    for rank, problem in enumerate(problems):
        if problem is not None:
            return f"on {group.describe([rank])}, {problem}"
    return None


def warn(substitute: str, given_up: str, obstacle: object) -> None:
    """Log that `substitute` runs in place of `given_up`, and why. Of a group, rank 0 alone does."""
    logger = logging.getLogger("tpcomm")
    logger.warning("tpcomm: using %s, not %s: %s", substitute, given_up, obstacle)
