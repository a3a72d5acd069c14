"""Prints users' text, such as a path or a row of data, so that it stays text."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def printable(text: str) -> str:
    r"""`text`, with each character that a terminal would obey written out, as in `\x1b`."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class PlainConsole(Console):
    """A rich console that reads no markup, emoji name or escape code in a string.

    Args:
        options: Those of rich's `Console`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """rich calls this for each string, in a table's cells too."""
        return super().render_str(printable(text), **options)
