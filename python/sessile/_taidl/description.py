"""Collects a description as TAIDL's calls give it. The compiler's core reads and checks it."""

import copy
import os
import sys
from collections.abc import Sequence
from typing import Any

from sessile import _native
from sessile._error import Error
from sessile._files import cache_directory
from sessile._taidl.arguments import Expression, listed, whole_number
from sessile._taidl.oracle import Oracle

Regions = Sequence[Sequence[Any]]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise Error(f"{what} must be a string, but is {value!r}")
    return value.encode(errors="backslashreplace").decode().removeprefix("\ufeff")


def _expression(value: Any, what: str) -> str:
    return _text(value, what) if isinstance(value, str) else str(whole_number(value, what))


def _lines(values: Any, what: str) -> list[str]:
    texts = [values] if isinstance(values, str) else listed(values, what)
    lines = [line.strip(" \t;") for text in texts for line in _text(text, what).splitlines()]
    return [line for line in lines if line]


class Instruction:
    """Made by `Accelerator.add_instruction`."""

    __module__ = "sessile.isa"

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._title = f"instruction {fields['name']!r} ({fields['place']})"

    def set_inputs(self, input: Regions) -> None:
        """Each region is [buffer, starts, lengths], or [buffer, starts, lengths, strides]."""
        self._fields["inputs"] = self._regions(input)

    def set_outputs(self, output: Regions) -> None:
        """The regions that the results are written to, as for `set_inputs`."""
        self._fields["outputs"] = self._regions(output)

    def add_semantics(self, input: str) -> None:
        """What it computes, as HLO text with integer expressions in backticks."""
        self._fields["semantics"] = _text(input, f"{self._title}: the semantics")

    def allow_as(self, input: str) -> None:
        """Let the compiler use it for these exact semantics, which it only approximates."""
        self._fields["ideal"] = _text(input, f"{self._title}: the exact semantics")

    def add_constraints(self, input: str | Sequence[str]) -> None:
        """Conditions on attributes and registers, in a list or one to a line."""
        self._fields["constraints"] += _lines(input, f"{self._title}: the constraints")

    def set_inplace(self, flags: Sequence[bool]) -> None:
        """For each input, whether it must lie where the output does."""
        self._set_flags("in_place", flags)

    def set_apart(self, flags: Sequence[bool]) -> None:
        """For each input, whether it must not overlap the output."""
        self._set_flags("apart", flags)

    def set_no_partial_overlap(self, flags: Sequence[bool]) -> None:
        """For each input, whether it must either lie where the output does or not overlap it."""
        self._set_flags("never_partial", flags)

    def _set_flags(self, name: str, flags: Sequence[bool]) -> None:
        self._fields[name] = [bool(flag) for flag in listed(flags, f"{self._title}: the flags")]

    def _regions(self, regions: Regions) -> list[dict[str, Any]]:
        result = []
        for region in listed(regions, f"{self._title}: the regions"):
            parts = listed(region, f"{self._title}: a region")
            if len(parts) not in (3, 4):
                raise Error(
                    f"{self._title}: a region must be [buffer, starts, lengths], with or without "
                    f"strides, but is {region!r}"
                )
            fields: dict[str, Any] = {"buffer": _text(parts[0], f"{self._title}: a buffer")}
            for position, name in enumerate(("starts", "lengths", "strides"), 1):
                values = parts[position] if position < len(parts) else ()
                what = f"{self._title}: {name}"
                fields[name] = [_expression(value, what) for value in listed(values, what)]
            result.append(fields)
        return result


class Accelerator:
    """An accelerator's memories, control registers and instructions.

    It has "d0", a main memory that is addressed in bytes. Pass it to `sessile.compile` as the
    target, or to `generate_oracle` for hand-written kernels.

    Attributes:
        search_budget: How many goals the compiler may try for each tensor that it stores.
    """

    __module__ = "sessile.isa"

    def __init__(self, name: str, base_dir: object = None) -> None:
        """`base_dir` is accepted for TAIDL's sake: Sessile writes no files."""
        self.name = _text(name, "the accelerator's name")
        self.search_budget: int = _native.default_search_budget
        self._parts: dict[str, list[Any]] = {
            key: [] for key in ("memories", "registers", "instructions", "approximations")
        }
        self._latest: tuple[object, _native.Accelerator] | None = None

    def __repr__(self) -> str:
        return f"Accelerator({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None}

    def add_data_model(
        self,
        model_name: str,
        dimensions: Sequence[Expression],
        unit_dim: Sequence[Expression],
        var_type: str,
    ) -> None:
        """Add a buffer, with its addressed dimensions, those of a unit, and a type such as "s8"."""
        what = f"data model {model_name!r}: "
        sizes = {
            key: [whole_number(size, what + "a size") for size in listed(given, what + "the sizes")]
            for key, given in (("dimensions", dimensions), ("unit", unit_dim))
        }
        name, element = _text(model_name, what + "the name"), _text(var_type, what + "the type")
        self._parts["memories"].append({"name": name, "type": element, **sizes})

    def add_initial_state(self, name: str, value: int) -> None:
        """Add a control register, which expressions read as @s.name."""
        register = _text(name, "a register's name"), whole_number(value, f"register {name!r}")
        self._parts["registers"].append(register)

    def add_instruction(
        self,
        instruction: str,
        computation_attr: Sequence[str],
        addressing_attr: Sequence[str],
        cost: Expression = "0",
        update: str | Sequence[str] = (),
        constraints: str | Sequence[str] = (),
        engine: str | None = None,
    ) -> Instruction:
        """Add an instruction, whose attributes expressions read as @c.name and @a.name.

        Constraints see the registers before the updates, and all else sees them after. Instructions
        of different engines overlap in time. Those without one share the engine "default".
        """
        caller = sys._getframe(1)
        place = f"{os.path.basename(caller.f_code.co_filename)}, line {caller.f_lineno}"
        what = f"instruction {instruction!r} ({place}): "
        fields: dict[str, Any] = {
            "name": _text(instruction, what + "the name"),
            "place": _text(place, "a place"),
            "cost": _expression(cost, what + "the cost"),
            "updates": _lines(update, what + "the updates"),
            "constraints": _lines(constraints, what + "the constraints"),
            "engine": "default" if engine is None else _text(engine, what + "the engine"),
            "semantics": "",
            "ideal": "",
            **{key: [] for key in ("inputs", "outputs", "in_place", "apart", "never_partial")},
        }
        for key, names in (("computational", computation_attr), ("addressing", addressing_attr)):
            what_names = f"{what}the {key} attributes"
            fields[key] = [_text(name, what_names) for name in listed(names, what_names)]
        self._parts["instructions"].append(fields)
        return Instruction(fields)

    def allow_approximation(self, exact: str, approximate: str) -> None:
        """Let the compiler put one formula of scalars in the place of another. Both are HLO."""
        rule = _text(exact, "the exact formula"), _text(approximate, "the approximate formula")
        self._parts["approximations"].append(rule)

    def generate_oracle(self) -> Oracle:
        """The simulator for hand-written kernels, with TAIDL's `kernel` and `api`."""
        return Oracle(self._built(), self._parts)

    def generate_backend(self) -> "Accelerator":
        """Analyse the instructions now, rather than in the first compile, and return the target."""
        self._built().unused_instructions()
        return self

    def _built(self) -> _native.Accelerator:
        """The core's form of the description as it stands, which keeps what has been compiled."""
        description = {"name": self.name, **self._parts}
        budget = whole_number(self.search_budget, "search_budget")
        key = description, budget, os.fsencode(cache_directory())
        if self._latest is None or self._latest[0] != key:
            self._latest = copy.deepcopy(key), _native.Accelerator(*key)
        return self._latest[1]
