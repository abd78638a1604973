"""Users' text on its way out: it must stay text in a terminal and in a spreadsheet."""

import re
import sys

from ..tabular.cells import is_plain_number


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def csv_cell(text: str) -> str:
    text = printable(text)
    if text.lstrip().startswith(("=", "+", "-", "@")) and not is_plain_number(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
