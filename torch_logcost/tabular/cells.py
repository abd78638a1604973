"""What a cell can hold: a number in either convention, a missing marker, or a word."""

import re
import unicodedata
from collections.abc import Sequence

_EXPONENT = r"(?:[eE][+-]?\d+)?"
PLAIN_NUMBER = rf"[+-]?(?:\d+\.?\d*|\.\d+){_EXPONENT}"
SPACES = " \u00a0\u202f'’"
GROUP_MARKS = {".": "," + SPACES, ",": "." + SPACES}
# By decimal mark. Thousands may be grouped with the other mark, a space or an apostrophe.
NUMBER = {
    mark: rf"[+\-−]?(?:(?:\d+|[1-9]\d?\d?(?:[{groups}]\d\d\d)+)(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"
    for mark, groups in GROUP_MARKS.items()
}
ANY_NUMBER = rf"(?:{NUMBER['.']}|{NUMBER[',']})"
AMOUNT = rf"[-(]?[$€£¥]\s?{ANY_NUMBER}\)?|{ANY_NUMBER}\s?[%$€£¥]|\({ANY_NUMBER}\)"
DATE = (
    r"(?i)(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?,? \d{4})(?:[ T].*)?"
)

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"]
# These can be real levels of a category, so they count as missing only among numbers.
MISSING_NUMBER = [*MISSING, "none", "-", "--", "–", "—", "."]


def is_number(cell: str) -> bool:
    return re.fullmatch(ANY_NUMBER, cell) is not None


def is_plain_number(cell: str) -> bool:
    return re.fullmatch(PLAIN_NUMBER, cell) is not None


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_NUMBER and not is_number(cell)


def loosely(text: str) -> str:
    """The same for spellings that differ only in letter case, Unicode form, spacing or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def number_text(value: float) -> str:
    """One spelling for 1, 1.0 and +1."""
    return repr(float(value) + 0.0).removesuffix(".0")


def listing(values: Sequence[object], most: int = 6) -> str:
    return ", ".join(repr(value) for value in values[:most]) + ", ..." * (len(values) > most)
