"""Saved models: what a model keeps in order to be saved, and how one is opened."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sessile import _native
from sessile._error import Error
from sessile._model import Model, check_threads, compile_graph, make_options
from sessile._signature import Signature
from sessile._taidl.description import Accelerator

MAGIC = b"\x89Sessile"

Write = Callable[[bytes], object]


class Original(NamedTuple):
    """A model that was compiled in this process."""

    graph: Callable[[], _native.Graph]
    choices: dict[str, Any]
    """The arguments of `make_options`."""
    encodings: dict[str, str]

    def write(self, write: Write, is_portable: bool) -> None:
        graph, choices = self.graph(), dict(self.choices)
        options = make_options(Signature(graph), **choices)
        if isinstance(target := choices.get("target"), Accelerator):
            choices["target"] = {
                "name": target.name,
                "search_budget": target.search_budget,
                **target._parts,
            }
        settings = json.dumps({"options": choices, "encodings": self.encodings}, default=int)
        _native.save(graph, options, settings, is_portable, write)

    def reader(self) -> Callable[[bytes], Model]:
        return unpickle


class Opened(NamedTuple):
    """A model that was loaded, which is saved again as it was."""

    file: _native.SavedModel

    def write(self, write: Write, is_portable: bool) -> None:
        self.file.write(write)

    def reader(self) -> Callable[[bytes], Model]:
        return unpickle


def is_saved_model(path: Path) -> bool:
    """By its name, so that a damaged one is reported as such, or else by its first bytes."""
    if path.suffix == ".sessile" or not path.is_file():
        return path.suffix == ".sessile"
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a model that `Model.save` wrote. It holds machine code: trust it as you would a program.

    Args:
        path: The file.
        threads: How many threads a run uses. By default, as when the model was compiled.

    Raises:
        Error: The file is missing or damaged, or comes from a later release.
    """
    if not isinstance(path, str | os.PathLike) or b"\0" in os.fsencode(path):
        raise Error(f"path must be the path of a saved model, but is {path!r}")
    check_threads(threads)
    return _open(_native.SavedModel.open(os.fsencode(path)), threads)


def unpickle(contents: bytes) -> Model:
    """Pickles name this function, so it must stay where it is."""
    return _open(_native.SavedModel.from_bytes(contents), None)


def _open(file: _native.SavedModel, threads: int | None) -> Model:
    settings = json.loads(file.settings())
    choices = settings["options"]
    if (compiled := file.model(int(threads or 0))) is not None:
        model = Model(compiled, Signature(compiled), "cpu")
    else:
        if isinstance(parts := choices.get("target"), dict):
            target = choices["target"] = Accelerator(parts.pop("name"))
            target.search_budget = parts.pop("search_budget")
            target._parts.update(parts)
        if choices.get("target", "cpu") == "cpu":
            # They were tuned for another CPU.
            choices.pop("schedules", None)
        model = compile_graph(
            file.graph(), **{**choices, "threads": threads or choices.get("threads")}
        )
    model._encode(settings["encodings"])
    model._contents = Opened(file)
    return model
