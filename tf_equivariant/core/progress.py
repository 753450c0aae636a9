"""Progress bars and the status line. They show only on a terminal, never in a file or a pipe."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# The status line's clock shows whole seconds, so it is redrawn twice as often.
_TICK_SECONDS = 0.5
_lines: list[tqdm] = []


def bar(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """Returns a progress bar that is erased when it ends."""
    return tqdm(items, label, total, leave=False, disable=None)


@contextmanager
def status_line() -> Iterator[None]:
    """Shows a running clock, and what `doing` last said, for work that cannot be counted."""
    line = tqdm(desc="working", bar_format="{desc}... {elapsed}", leave=False, disable=None)
    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(_TICK_SECONDS):
            line.refresh()

    ticker = threading.Thread(target=tick, daemon=True)
    with line:
        _lines.append(line)
        ticker.start()
        try:
            yield
        finally:
            ended.set()
            ticker.join()
            _lines.remove(line)


@contextmanager
def doing(label: str) -> Iterator[None]:
    """Names the work on the status line, if a command shows one. It is also a decorator."""
    before = [(line, line.desc) for line in _lines if not line.disable]
    for line, _ in before:
        line.set_description_str(label)
    try:
        yield
    finally:
        for line, earlier in before:
            line.set_description_str(earlier)
