"""Keep a user's text as text when a spreadsheet opens our CSV files."""

import re


def spreadsheet_text(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and re.match(r"\s*[-=+@]", value):
        return value if re.fullmatch(r"[-+]\d+(\.\d+)?", value) else f"'{value}"
    return value
