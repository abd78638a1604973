"""What the command writes: notes on stderr, and cells that stay text in a spreadsheet."""

import re
import sys

from .._text import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def csv_cell(text: str) -> str:
    text = printable(text)
    # A bare sign or a signed number is no formula.
    if text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(
        r"[+-](?:[\d.,]+(?:[eE][+-]?\d+)?%?)?", text
    ):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
