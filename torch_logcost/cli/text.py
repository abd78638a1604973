"""Users' text on its way out: it must stay text in a terminal and in a spreadsheet."""

import re
import sys
from collections.abc import Sequence

from .cells import is_plain_number


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def listing(values: Sequence[object], most: int = 6) -> str:
    return ", ".join(repr(value) for value in values[:most]) + ", ..." * (len(values) > most)


def csv_cell(text: str) -> str:
    text = printable(text)
    if text.lstrip().startswith(("=", "+", "-", "@")) and not is_plain_number(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
