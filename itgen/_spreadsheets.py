"""Keeping users' text as text in CSV files."""

import re


def as_cell(text: str) -> str:
    """`text`, with an apostrophe before it if a spreadsheet would run it as a formula."""
    number = re.fullmatch(r"[-+](\d+\.?\d*|\.\d+)?([eE][-+]?\d+)?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not number else text
