"""Arrays for measurements: read from and written to files, made up, and compared."""

import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from sessile import _native
from sessile._error import Error
from sessile._files import write_file
from sessile._signature import Array, Port, quoted


def restore_type(array: Array, dtype: np.dtype[Any]) -> Array:
    """NumPy's files record bfloat16 and the small types as bytes of no type."""
    is_untyped = array.dtype == f"V{dtype.itemsize}" and dtype.isbuiltin == 2
    return array.view(dtype) if is_untyped else array


def input_files(paths: Sequence[Path]) -> list[Path]:
    """A folder of ONNX's test data stands for its inputs."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        numbered = (path / f"input_{number}.pb" for number in itertools.count())
        if not (found := list(itertools.takewhile(Path.exists, numbered))):
            raise Error(f"cannot read {path}: it is a folder with no input_0.pb")
        files += found
    return files


def read_arrays(paths: Sequence[Path], ports: Sequence[Port]) -> dict[str, Array]:
    """A file of one array fills the input of its name, or else the first that is left."""
    names = [port.name for port in ports]
    arrays: dict[str, Array] = {}
    unplaced = []
    for path in input_files(paths):
        is_single = path.suffix.lower() in (".npy", ".pb")
        for name, array in _read_file(path).items():
            if name in arrays:
                raise Error(f"{path}: the input {name!r} is given twice")
            if is_single and name not in names:
                unplaced.append((path, array))
            else:
                arrays[name] = array
    left = [name for name in names if name not in arrays]
    if len(unplaced) > len(left):
        raise Error(f"no input is left for {unplaced[len(left)][0]}: there are {quoted(names)}")
    arrays |= {name: array for name, (_, array) in zip(left, unplaced, strict=False)}
    for port in ports:
        if port.name in arrays:
            arrays[port.name] = restore_type(arrays[port.name], port.dtype)
    return arrays


def _read_file(path: Path) -> dict[str, Array]:
    suffix = path.suffix.lower()
    if suffix == ".pb":
        import ml_dtypes

        name, array, small = _native.read_onnx_tensor(os.fsencode(path))
        return {name: array.view(getattr(ml_dtypes, small)) if small else array}
    try:
        if suffix == ".npy":
            with path.open("rb") as single:
                return {path.stem: np.lib.format.read_array(single)}
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for member in archive.namelist():
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy")] = np.lib.format.read_array(file)
            return arrays
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        kind = ".npy" if suffix == ".npy" else ".npz"
        raise Error(f"{path} is not a {kind} file of numeric arrays: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    write_file(path, lambda file: _write_archive(file, arrays))


def _write_archive(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    # np.savez would take an array called "file" or "allow_pickle" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def open_sizes(ports: Sequence[Port], given: Mapping[str, int]) -> dict[str, int]:
    """A size for each open dimension: the given one, or else 1."""
    sizes = {size: 1 for port in ports for size in port.shape if isinstance(size, str)}
    if unknown := [name for name in given if name not in sizes]:
        raise Error(f"unknown dimension {quoted(unknown)}: the open ones are {quoted(sizes)}")
    return {**sizes, **given}


def fixed_shapes(ports: Sequence[Port], given: Mapping[str, int]) -> dict[str, list[int]]:
    """The `shapes=` that fix the given dimensions."""
    sizes = open_sizes(ports, given)
    shapes = {}
    for port in ports:
        names = [size for size in port.shape if isinstance(size, str)]
        if any(name in given for name in names):
            if missing := [name for name in names if name not in given]:
                raise Error(f"input {port.name!r} also needs a size for {quoted(missing)}")
            shapes[port.name] = [sizes[at] if isinstance(at, str) else at for at in port.shape]
    return shapes


def seeded_arrays(ports: Sequence[Port], sizes: Mapping[str, int]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    arrays = {}
    for port in ports:
        shape = [sizes[size] if isinstance(size, str) else size for size in port.shape]
        if math.prod(filter(None, shape)) > 2**40:
            raise Error(f"input {port.name!r} would be too large, with shape {shape}")
        if port.dtype.kind in "biu":
            # Zeros and ones are valid as indices and as masks, if no row is wholly masked.
            array = random.integers(0, 2, shape, np.uint8).astype(port.dtype)
            np.atleast_1d(array)[..., :1] = 1
        else:
            array = random.standard_normal(shape, np.float32).astype(port.dtype, copy=False)
        arrays[port.name] = array
    return arrays


def relative_error(actual: Array, expected: Array) -> float:
    """‖actual - expected‖ / ‖expected‖. Shapes, infinities and NaNs must match exactly."""
    if actual.shape != expected.shape:
        return math.inf
    difference = scale = 0.0
    step = 1 << 18
    for start in range(0, actual.size, step):
        left, right = (
            np.asarray(array.reshape(-1)[start : start + step], np.float64)
            for array in (actual, expected)
        )
        finite = np.isfinite(left) & np.isfinite(right)
        if not finite.all():
            if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
                return math.inf
            left, right = left[finite], right[finite]
        difference = math.hypot(difference, _norm(left - right))
        scale = math.hypot(scale, _norm(right))
    if difference == 0:
        return 0.0
    return difference / scale if scale > 0 else math.inf


def _norm(values: Array) -> float:
    # No BLAS, whose threads would go on spinning while the next engine is timed.
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.square(values / largest).sum())
