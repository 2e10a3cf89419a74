"""Showing a run's progress: as a bar in a terminal or a notebook, and as plain lines in a log."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lockstep.monitoring.stats import RunStats

SECONDS_BETWEEN_DRAWS = 1.0
SECONDS_BETWEEN_LINES = 30.0
WIDEST = 100


class Status(NamedTuple):
    done: int
    total: int | None
    seconds_left: float | None = None
    stats: RunStats | None = None
    loss: float = 0.0
    grad_norm: float = 0.0
    skipped: int = 0

    def place(self) -> str:
        return f"update {self.done}" + ("" if self.total is None else f"/{self.total}")

    def time_left(self) -> str:
        if self.seconds_left is None:
            return ""
        return f"{datetime.timedelta(seconds=round(self.seconds_left))} left"

    def figures(self) -> list[tuple[str, str, str]]:
        """Each value, between the words that stand before and after it."""
        if not (stats := self.stats):
            return []
        has_tokens = stats.tokens_per_second is not None
        speed = _abridged(stats.tokens_per_second or stats.weight_per_second)
        figures = [
            ("loss ", f"{self.loss:#.4g}", ""),
            ("grad norm ", f"{self.grad_norm:#.3g}".rstrip("."), ""),
            ("", speed, " tokens/s" if has_tokens else " samples/s"),
            stats.mfu is not None and ("MFU ", f"{stats.mfu:.0%}", ""),
            ("", f"{stats.peak_memory / 1e9:.1f}", " GB"),
            self.skipped and ("", str(self.skipped), " skipped"),
        ]
        return [figure for figure in figures if isinstance(figure, tuple)]


def _abridged(number: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def as_line(status: Status) -> str:
    return "  ".join(filter(None, [status.place(), *map("".join, status.figures()), status.time_left()]))


def as_bar(status: Status, console: Console) -> Text:
    """Two lines, so that all figures fit in 80 columns. It is plain text, which rich draws faster than a table."""
    place, left = status.place(), status.time_left()
    text = Text.assemble((place, "bold"), " ")
    room = min(console.width, WIDEST) - len(place) - len(left or "0:00:00 left") - 3
    if status.total and room > 4:
        line, filled = (
            "-" if console.options.ascii_only else "━",
            min(room * status.done // status.total, room),
        )
        rest = line if console.color_system and not console.no_color else " "
        text.append_tokens([(line * filled, "cyan"), (rest * (room - filled), "bar.back"), (" ", "")])
    text.append(left, "dim")
    for number, (before, value, after) in enumerate(status.figures()):
        text.append_tokens([("  " if number else "\n", ""), (before, "dim"), (value, ""), (after, "dim")])
    return text


@contextlib.contextmanager
def open_display(first: Status) -> Iterator[tuple[Callable[[Status], object], float]]:
    """Yields the function that draws, and the seconds to leave between its calls."""
    console = Console(stderr=True)
    if console.is_jupyter:
        # Unlike rich's own live display, this needs no ipywidgets.
        from IPython.display import display

        cell = display(as_bar(first, console), display_id=True)
        yield lambda status: cell.update(as_bar(status, console)), SECONDS_BETWEEN_DRAWS
    elif console.is_interactive and sys.stderr.isatty():
        # No thread draws, since loaders fork. What is printed goes above the bar, unless it goes to a file.
        options = {"auto_refresh": False, "redirect_stdout": sys.stdout.isatty()}
        with Live(as_bar(first, console), console=console, **options) as live:  # type: ignore[arg-type]
            # A job that is killed would leave the cursor hidden.
            console.show_cursor()
            yield (
                lambda status: live.update(as_bar(status, console), refresh=True),
                SECONDS_BETWEEN_DRAWS,
            )
    else:
        yield lambda status: print(as_line(status), file=sys.stderr, flush=True), SECONDS_BETWEEN_LINES
