"""Writes files so that no reader ever sees half of one."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import IO

from sessile._error import Error

AnyPath = str | bytes | os.PathLike[str]


def write_file(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Replace the file whole, or leave it as it was."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("wb") as file:
                write(file)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".sessile-{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    write_file(path, lambda file: file.write(text.encode()))


def check_spared(
    path: AnyPath | None, output: AnyPath | None, role: str = "the model itself"
) -> None:
    """Refuse an output that would replace this input, under any of its names."""
    if (
        path
        and output
        and os.path.isfile(path)
        and os.path.exists(target := os.path.realpath(output))
        and os.path.samefile(path, target)
    ):
        raise Error(f"the output would replace {role}, {os.fsdecode(path)}")


def cache_directory() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("SESSILE_CACHE_DIR") or os.path.join(caches, "sessile")


def records_path() -> str:
    return os.path.join(cache_directory(), "tuning", "records.json")
