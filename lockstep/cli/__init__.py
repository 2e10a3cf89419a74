"""The `lockstep` command. Each subcommand imports torch only once it runs."""

import sys
from typing import Annotated

import typer

from lockstep.cli import check, checkpoint, config, env, plan, selftest
from lockstep.errors import LockstepError
from lockstep.version import __version__

app = typer.Typer(
    help="One training loop and one checkpoint for DDP, FSDP and DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("config")(config.show_config)
app.command("env")(env.show_environment)
app.command("selftest")(selftest.selftest)
app.command("check")(check.check)
app.command("plan")(plan.plan)
app.add_typer(checkpoint.app, name="checkpoint")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"lockstep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="lockstep")
    except LockstepError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
