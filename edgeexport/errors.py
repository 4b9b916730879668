"""The error for bad input. Any other exception that reaches the user is a bug of ours."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the object, what was expected, what was found and the remedy."""


def suggest(word: str, known: Iterable[str], likeness: float = 0) -> str:
    """A sentence that proposes the nearest of `known`, with a leading space; empty if there is none."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """What another library's exception says, as one sentence for a message of ours."""
    lines = str(error).strip().splitlines()
    return (lines[0].rstrip(". ") if lines else type(error).__name__) + "."
