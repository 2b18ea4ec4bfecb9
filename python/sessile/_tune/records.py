"""The file of tuning records, which users may edit and processes may write at the same time."""

import fcntl
import json
import time
import warnings
from pathlib import Path
from typing import Any

from sessile._error import Error
from sessile._files import records_path, write_file
from sessile._model import Schedules

VERSION = 1
AUTOMATIC = "auto"
"""The value of a knob that is left to the cost model."""

Record = dict[str, Any]


class DamagedError(Error):
    pass


def read_records() -> list[Record]:
    path = records_path()
    try:
        contents = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is not valid JSON: {error}") from None
    version = contents.get("version") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise Error(f"{path} has version {version}, but this release knows only up to {VERSION}")
    records = contents.get("records") if version == VERSION else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise DamagedError(f'{path} must hold "version": {VERSION} and a list of "records"')
    return records


def find_record(kernel: str, device: str) -> Record | None:
    try:
        records = read_records()
    except Error as error:
        warnings.warn(f"tuning records are ignored: {error}", stacklevel=2)
        return None
    return next((record for record in records if _is_for(record, kernel, device)), None)


def schedules_of(record: Record) -> Schedules:
    """The knobs that are set. A mistake in one costs only that one."""
    schedules: Schedules = {}
    given = record.get("schedules", {})
    for key, settings in given.items() if isinstance(given, dict) else [("schedules", given)]:
        for knob, value in settings.items() if isinstance(settings, dict) else [("", settings)]:
            is_whole = isinstance(value, int | float) and abs(value) < 2**62 and value % 1 == 0
            if knob and is_whole and (key + knob).isascii():
                schedules.setdefault(key, {})[knob] = int(value)
            elif value != AUTOMATIC:
                complain(record, key, knob, f'expected a whole number or "auto", found {value!r}')
    return schedules


def complain(record: Record, key: str, knob: str, fault: str) -> None:
    place = f"the record of {record.get('name')!r}, at {key!r} {knob!r}"
    warnings.warn(f"{records_path()}: {place}: {fault}", stacklevel=2)


def save_record(record: Record | None) -> None:
    """Add or replace one record, unless a pinned one stands there. `None` only tries the file."""
    path = Path(records_path())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            records = _read_or_set_aside(path)
            if record is None:
                return
            old = [each for each in records if _is_for(each, record["kernel"], record["device"])]
            if not old:
                records.append(record)
            elif not old[0].get("pinned"):
                old[0].update(record)
            text = json.dumps({"version": VERSION, "records": records}, indent=2) + "\n"
            write_file(path, lambda file: file.write(text.encode()))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _read_or_set_aside(path: Path) -> list[Record]:
    try:
        return read_records()
    except DamagedError as error:
        aside = path.rename(path.with_suffix(f".damaged-{time.time_ns()}.json"))
        warnings.warn(f"{error}. It is kept as {aside}", stacklevel=2)
        return []


def _is_for(record: Record, kernel: str, device: str) -> bool:
    return (record.get("kernel"), record.get("device")) == (kernel, device)
