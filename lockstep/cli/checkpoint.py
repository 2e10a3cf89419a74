"""`lockstep checkpoint`: looking into, comparing, converting and tidying checkpoints, in one process."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from lockstep.errors import ConfigError, LockstepError, printable, require_extra, without_secrets

app = typer.Typer(
    help="Inspect, compare, convert or tidy checkpoints. Needs no GPU, no DeepSpeed and no model code.",
    no_args_is_help=True,
)

PathArgument = Annotated[
    str,
    typer.Argument(
        metavar="CHECKPOINT", help="A checkpoint's folder or URL, or a manager's root for its newest one."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
StorageOption = Annotated[
    str | None,
    typer.Option(
        "--storage-options", metavar="JSON", help='Options for fsspec, such as {"endpoint_url": "..."}.'
    ),
]


@app.command()
def inspect(
    path: PathArgument,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor too.")] = False,
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a checkpoint's step and parts. Reads the manifest alone."""
    from lockstep.checkpointing import inspect_checkpoint

    with _errors_as_json(as_json):
        summary = inspect_checkpoint(_find(path, _parse_options(storage_options)))
    if as_json:
        _print_json(summary)
        return
    facts = {
        "path": summary["path"],
        "step": summary["step"],
        "created": summary["created"],
        "written by": f"{summary['written_by']}, world size {summary['world_size']}",
        "run": (summary["lineage"] or {}).get("run", "not recorded"),
        "score": "none" if summary["score"] is None else summary["score"],
        "format": f"version {summary['format_version']}",
        "size": f"{_size(summary['bytes'])} in {summary['files']} files",
        "export": summary["export"] or "none",
    }
    _print_table([(name, str(value)) for name, value in facts.items()])
    parts = summary["parts"]
    rows = [
        (name, part["kind"], f"{len(part['tensors'])}", f"{part['elements']:,}", _size(part["bytes"]))
        for name, part in parts.items()
    ]
    typer.echo()
    _print_table([("part", "kind", "tensors", "elements", "size"), *rows])
    if tensors:
        listed = [
            (name, key, tensor["dtype"], str(tensor["shape"]))
            for name, part in parts.items()
            for key, tensor in part["tensors"].items()
        ]
        typer.echo()
        _print_table([("part", "tensor", "type", "shape"), *listed])


@app.command()
def verify(path: PathArgument, storage_options: StorageOption = None, as_json: JsonOption = False) -> None:
    """Check every byte against its checksum. Names each damaged file, and then exits with 1."""
    from lockstep.checkpointing import verify_checkpoint

    with _errors_as_json(as_json), _progress_bar("Verifying") as progress:
        result = verify_checkpoint(_find(path, _parse_options(storage_options)), progress=progress)
    if as_json:
        _print_json(result)
    else:
        typer.echo(
            f"{printable(result['path'])} is intact: step {result['step']}, {_size(result['bytes'])} in "
            f"{result['files']} files."
        )


@app.command()
def export(
    path: PathArgument,
    directory: Annotated[str, typer.Argument(metavar="DIRECTORY", help="The folder or URL to write to.")],
    part: Annotated[str, typer.Option(help="The model's name in the checkpoint.")] = "model",
    dtype: Annotated[
        str | None, typer.Option(help="Such as bfloat16. By default, the type that the model arrived in.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="The most bytes in one weights file.")] = "4GB",
    processor: Annotated[
        str | None, typer.Option(help="A Hugging Face name or folder whose tokenizer or processor to add.")
    ] = None,
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint's model as from_pretrained or load_state_dict reads it."""
    from lockstep.checkpointing import export_checkpoint, open_folder

    with _errors_as_json(as_json), _progress_bar("Exporting") as progress:
        options = _parse_options(storage_options)
        # The options are the checkpoint's, unless only the output has a URL.
        source = _find(path, None if _scheme(directory) and not _scheme(path) else options)
        is_same_store = _scheme(directory) and _scheme(path) in ("", _scheme(directory))
        target = open_folder(directory, options if is_same_store else None)
        files = export_checkpoint(
            source,
            target,
            part=part,
            dtype=dtype,
            max_shard_size=max_shard_size,
            processor=_load_processor(processor) if processor else None,
            progress=progress,
        )
    if as_json:
        _print_json({"path": str(source), "directory": str(target), "files": files})
    else:
        typer.echo(printable(f"Exported {part!r} of {source} to {target}:"))
        typer.echo("\n".join(f"  {printable(name)}" for name in files))


@app.command("import")
def import_(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="Another library's checkpoint: its folder, file or URL.")
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="The folder or URL to write to.")],
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint of DeepSpeed, torch.distributed.checkpoint, Accelerate, Trainer or Lightning."""
    from lockstep.checkpointing import import_checkpoint

    with _errors_as_json(as_json):
        result = import_checkpoint(source, destination, storage_options=_parse_options(storage_options))
    if as_json:
        _print_json(result)
        return
    typer.echo(
        printable(f"Imported {', '.join(result['parts'])} of step {result['step']} to {result['path']}.")
    )
    for item in result["left_out"]:
        typer.echo(printable(f"Not carried over: {item}"))


@app.command()
def average(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC... DST", help="The checkpoints, and then a new folder or URL to write to."
        ),
    ],
    part: Annotated[str, typer.Option(help="The model's name in the checkpoints.")] = "model",
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint with the mean of the weights of some others."""
    from lockstep.checkpointing import average_checkpoints

    with _errors_as_json(as_json):
        *sources, destination = _open_all(paths, storage_options)
        result = average_checkpoints(sources, destination, part=part)
    if as_json:
        _print_json(result)
    else:
        typer.echo(printable(f"Averaged {part!r} of {len(sources)} checkpoints into {result['path']}."))


@app.command()
def diff(
    one: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, or a manager's root.")],
    other: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 where they differ.")] = False,
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tensors and the state in which two checkpoints differ, and by how much."""
    from lockstep.checkpointing import diff_checkpoints

    with _errors_as_json(as_json):
        result = diff_checkpoints(*_open_all([one, other], storage_options))
    if as_json:
        _print_json(result)
    else:
        rows = [
            (
                each["part"],
                each["name"],
                _number(each.get("max_abs")),
                _number(each.get("relative")),
                each["note"],
            )
            for each in result["differences"]
        ]
        if rows:
            _print_table([("part", "name", "max abs", "relative", ""), *rows])
        verdict = f"{len(rows)} differences" if rows else "identical"
        typer.echo(
            f"Steps {result['steps'][0]} and {result['steps'][1]}, {result['compared']} tensors: {verdict}."
        )
    raise typer.Exit(int(exit_code and not result["identical"]))


@app.command()
def clean(
    root: Annotated[
        str, typer.Argument(metavar="ROOT", help="A manager's root, or the folder of a Ray run.")
    ],
    storage_options: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the checkpoints that were set aside, and the run's snapshots in this machine's memory."""
    from lockstep.checkpointing import clean_root

    with _errors_as_json(as_json):
        result = clean_root(root, storage_options=_parse_options(storage_options))
    if as_json:
        _print_json(result)
        return
    for name in result["set_aside"]:
        typer.echo(f"Removed what was set aside in {name}.")
    typer.echo(f"Freed {_size(result['snapshot_bytes'])} of snapshots.")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _open_all(paths: list[str], storage_options: str | None) -> list[Any]:
    """The options are for those that are URLs."""
    from lockstep.checkpointing import open_folder

    options, has_url = _parse_options(storage_options), any(map(_scheme, paths))
    return [open_folder(path, options if _scheme(path) or not has_url else None) for path in paths]


def _find(path: str, options: dict[str, Any] | None) -> Any:
    from lockstep.checkpointing import open_folder
    from lockstep.checkpointing.series import checkpoint_or_newest

    return checkpoint_or_newest(open_folder(path, options))


def _scheme(path: str) -> str:
    return path.partition("://")[0] if "://" in path else ""


def _parse_options(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    # The text is not shown, since it may hold a secret.
    raise ConfigError("""--storage-options takes a JSON object, such as '{"anon": true}'.""")


def _load_processor(name: str) -> Any:
    require_extra("transformers", "hf", "--processor")
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--processor found no tokenizer or processor in {name!r}: {error}") from error


@contextlib.contextmanager
def _errors_as_json(as_json: bool) -> Iterator[None]:
    try:
        yield
    except LockstepError as error:
        if not as_json:
            raise
        typer.echo(json.dumps({"ok": False, "error": str(error)}, indent=2))
        raise typer.Exit(1) from error


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    from rich import console, progress

    screen = console.Console(stderr=True)
    columns = (
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, advance=done, total=total)


def _print_json(result: dict[str, Any]) -> None:
    typer.echo(without_secrets(json.dumps({"ok": True} | result, indent=2)))


def _print_table(rows: list[tuple[str, ...]]) -> None:
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
