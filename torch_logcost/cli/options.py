"""From the command line's words to what the table reader takes."""

from argparse import Namespace

from ..tabular.delimited import TextOptions


def listed(words: str | None) -> list[str]:
    return [word.strip() for word in (words or "").split(",") if word.strip()]


def text_options(options: Namespace) -> TextOptions:
    return TextOptions(
        separator=options.separator,
        header=None if options.header is None else options.header == "yes",
        decimal=options.decimal,
        missing=None if options.missing is None else listed(options.missing),
    )
