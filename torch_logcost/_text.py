"""Users' text on its way into a message or a table, where it must stay text."""

from collections.abc import Sequence

MAX_NAME_WIDTH = 48


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def listing(values: Sequence[object], most: int = 6) -> str:
    return ", ".join(repr(value) for value in values[:most]) + ", ..." * (len(values) > most)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *others = (min(MAX_NAME_WIDTH, max(map(len, column))) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
