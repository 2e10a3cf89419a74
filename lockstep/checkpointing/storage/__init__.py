"""Folders on a local disk or behind fsspec."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

from lockstep.checkpointing.storage.folder import PARTIAL_SUFFIX, Bytes, FileInfo, Folder
from lockstep.checkpointing.storage.local import LocalFolder
from lockstep.checkpointing.storage.remote import RemoteFolder, chain_links, protocols
from lockstep.errors import CheckpointError, ConfigError, require_extra, unless_secret

__all__ = ["PARTIAL_SUFFIX", "Bytes", "FileInfo", "Folder", "Location", "local_path", "open_folder"]

Location = str | os.PathLike[str] | Folder


def open_folder(
    path: Location, storage_options: Mapping[str, Any] | None = None, *, filesystem: Any = None
) -> Folder:
    """A folder that checkpoints can be saved to. Nothing is touched. Not collective.

    Args:
        path: A local path, an fsspec URL or a Ray checkpoint.
        storage_options: For the URL's fsspec file system.
        filesystem: An fsspec file system that `path` lies in.

    Raises:
        ConfigError: The arguments don't go together, or S3 support is not installed.
        CheckpointError: fsspec can't open the URL.
    """
    is_ray_checkpoint = _is_ray_checkpoint(path)
    if storage_options and (is_ray_checkpoint or isinstance(path, Folder)):
        raise ConfigError(f"A {type(path).__name__} brings its own file system. Leave storage_options out.")
    if isinstance(path, Folder):
        return path
    if is_ray_checkpoint:
        return _open_ray_checkpoint(path)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"Expected a folder's path or an fsspec URL, but got {path!r}.")
    location = inner = os.fspath(path)
    if filesystem is None and "://" not in location:
        if storage_options:
            raise ConfigError(
                f"storage_options are for URLs, and {location!r} is a local path. Leave them out."
            )
        return LocalFolder(os.path.expanduser(location))
    if filesystem is None:
        if location.startswith(("s3://", "s3a://")):
            require_extra("s3fs", "s3", "An s3:// path")
        try:
            filesystem, inner = _open_url(location, storage_options or {})
        except Exception as error:
            raise CheckpointError(
                f"Can't open {location}: {type(error).__name__}: {error}"
            ) from unless_secret(error)
    if protocols(filesystem) & {"file", "local"}:
        return LocalFolder(inner)
    return RemoteFolder(filesystem, inner, location.rstrip("/"))


def local_path(location: Any) -> Path | None:
    """None unless it is a path on a disk, or a Ray checkpoint at one."""
    if _is_ray_checkpoint(location):
        return Path(location.path) if location.filesystem.type_name == "local" else None
    if not isinstance(location, str | os.PathLike) or "://" in os.fspath(location):
        return None
    return Path(location).expanduser()


def _is_ray_checkpoint(location: Any) -> bool:
    """It passes for an `os.PathLike`, but raises when it is used as one."""
    return hasattr(location, "filesystem") and hasattr(location, "path")


def _open_url(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """fsspec would take every "::" for the end of a link in a chain."""
    links = chain_links(url)
    if len(links) > 1 and any("::" in link for link in links):
        raise ValueError('in a chained URL, no name may contain "::"')
    marker = secrets.token_hex(8)
    plain = "::".join(link.replace("::", marker) for link in links)
    filesystem, inner = fsspec.core.url_to_fs(plain, **storage_options)
    return filesystem, inner.replace(marker, "::")


def _open_ray_checkpoint(checkpoint: Any) -> Folder:
    """Its pyarrow file system already has the run's endpoint and credentials."""
    from fsspec.implementations.arrow import ArrowFSWrapper

    class Seeking(ArrowFSWrapper):
        def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
            # The wrapper would open a stream for a range that starts at 0, and then seek in it.
            return super().cat_file(path, start, end, seekable=True)

    arrow = checkpoint.filesystem
    wrapped = getattr(getattr(arrow, "handler", None), "fs", None)
    return open_folder(checkpoint.path, filesystem=wrapped or Seeking(arrow, skip_instance_cache=True))
