"""Progress bars and notes. Both go to stderr, so that stdout holds only results."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track as rich_track

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    """Tell the user what was inferred or is about to happen."""
    console.print(text)


def track(items: Iterable[T], description: str) -> Iterable[T]:
    """Iterate with a progress bar on a terminal, and with one line in a log."""
    if console.is_terminal:
        return rich_track(items, description, console=console, transient=True)
    note(f"{description} ...")
    return items
