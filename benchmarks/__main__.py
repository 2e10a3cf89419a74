"""`python -m benchmarks NAME`. Each module of this folder is a benchmark, and its `main` is the command."""

import ast
import importlib
import sys
from pathlib import Path

import typer

import benchmarks

app = typer.Typer(
    help=benchmarks.__doc__,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def list_benchmarks(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main() -> None:
    for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
        name = path.stem.replace("_", "-")
        # Only the chosen benchmark is imported: imports take seconds, and some benchmarks time them.
        is_chosen = name in sys.argv[1:2]
        command = importlib.import_module(f"benchmarks.{path.stem}").main if is_chosen else lambda: None
        app.command(name, help=ast.get_docstring(ast.parse(path.read_text("utf-8"))))(command)
    app(prog_name="python -m benchmarks")


if __name__ == "__main__":
    main()
