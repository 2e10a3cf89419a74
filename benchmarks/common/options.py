"""Command-line options that several benchmarks have."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

BACKENDS = ("ddp", "fsdp", "zero1", "zero2", "zero3")


def commas(help: str, convert: Callable[[str], Any] = str, *, choices: Collection[str] = ()) -> Any:
    """An option that takes a list with commas, as those of the `lockstep` command do."""

    def parse(given: str | Sequence[Any]) -> list[Any]:
        words = given.replace(",", " ").split() if isinstance(given, str) else given
        if not words or (choices and not set(words) <= set(choices)):
            raise typer.BadParameter(f"Give one or more of {', '.join(choices) or 'these'}, with commas.")
        return [convert(word) for word in words]

    return typer.Option(parser=parse, metavar="LIST", help=help)


Backends = Annotated[Any, commas("Lockstep's backends.", choices=BACKENDS)]
Json = Annotated[Path | None, typer.Option("--json", help="Where to write every figure.")]
Rounds = Annotated[int, typer.Option(min=1, help="How often each contender is measured.")]
Size = Annotated[int, typer.Option(min=1)]
Tiny = Annotated[bool, typer.Option("--tiny", help="A rehearsal, whose figures mean nothing.")]
Updates = Annotated[int, typer.Option(min=1, help="Updates that are timed.")]
