"""What a cell can hold: a number in either convention, a missing marker, or a word."""

import re
import unicodedata
from decimal import Decimal

_EXPONENT = r"(?:[eE][+-]?\d{1,9})?"
PLAIN_NUMBER = rf"[+-]?(?:\d+\.?\d*|\.\d+){_EXPONENT}"
SPACES = " \u00a0\u202f'’"
GROUP_MARKS = {".": "," + SPACES, ",": "." + SPACES}
PERCENT = r"[ \x{00a0}\x{202f}]?%$"  # in Arrow's syntax
# By decimal mark. Thousands may be grouped with the other mark, a space or an apostrophe.
NUMBER = {
    mark: rf"[+\-−]?(?:[1-9]\d?\d?(?:[{groups}]\d\d\d)+(?:[{mark}]\d*)?|(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT})"
    for mark, groups in GROUP_MARKS.items()
}
BARE_NUMBER = rf"(?:{NUMBER['.']}|{NUMBER[',']})"
ANY_NUMBER = f"{BARE_NUMBER}(?:[ \u00a0\u202f]?%)?"
AMOUNT = rf"[-(]?[$€£¥]\s?{BARE_NUMBER}\)?|{BARE_NUMBER}\s?[$€£¥]|\({BARE_NUMBER}\)"
DATE = (
    r"(?i)(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?,? \d{4})(?:[ T].*)?"
)

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"]
# These can be real levels of a category, so they count as missing only among numbers.
MISSING_NUMBER = [*MISSING, "none", "-", "--", "–", "—", "."]
TRUTHS = {"false": 0, "true": 1}


def is_number(cell: str) -> bool:
    return re.fullmatch(ANY_NUMBER, cell) is not None


def is_plain_number(cell: str) -> bool:
    return re.fullmatch(PLAIN_NUMBER, cell) is not None


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_NUMBER and not is_number(cell)


def loosely(text: str) -> str:
    """The same for spellings that differ only in letter case, Unicode form, spacing or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def meaning(text: str) -> str | Decimal:
    """The same for loose spellings, for numbers of exactly one value, and for true and 1."""
    loose = loosely(text)
    number = loose.replace(",", ".")
    return Decimal(number) if is_plain_number(number) else Decimal(TRUTHS[loose]) if loose in TRUTHS else loose


def as_numbers(cell: str) -> set[str]:
    """The standard spellings of what it is worth, under either decimal mark."""
    readings = (re.sub(f"[{GROUP_MARKS[mark]}]", "", cell) for mark in NUMBER if re.fullmatch(NUMBER[mark], cell))
    return {number_text(float(text.replace(",", ".").replace("−", "-"))) for text in readings}


def level_text(cell: str) -> str:
    """1, 1.0 and +1 are one level. Other codes keep every digit, for 250.1 need not be 250.10."""
    whole = re.fullmatch(r"\+?(-?\d+)(?:[.,]0)?", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


def number_text(value: float) -> str:
    return str(value) if isinstance(value, int) else repr(float(value) + 0.0).removesuffix(".0")
