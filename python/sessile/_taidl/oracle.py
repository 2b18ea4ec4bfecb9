"""Hand-written kernels, recorded once and run in the simulator."""

import contextvars
import json
import math
import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sessile import _native
from sessile._error import Error
from sessile._signature import Array, quoted
from sessile._taidl.arguments import Expression, listed, whole_number

Specifications = Sequence[Mapping[str, Any]]


class Placed(NamedTuple):
    """A tensor in main memory."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def read(given: Mapping[str, Any], what: str) -> "Placed":
        if not isinstance(given, Mapping) or not {"addr", "shape", "dtype"} <= given.keys():
            raise Error(f'{what} needs "addr", "shape" and "dtype", but is {given!r}')
        sizes = listed(given["shape"], f"the shape of {what}")
        try:
            dtype = np.dtype(given["dtype"])
        except TypeError as error:
            raise Error(f"{what}: {error}") from None
        return Placed(
            whole_number(given["addr"], f"the address of {what}"),
            dtype,
            tuple(whole_number(size, f"a size of {what}") for size in sizes),
        )

    def conform(self, value: Any, what: str) -> Array:
        array = np.asarray(value, order="C")
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise Error(
                f"{what}: expected {self.dtype.name}{list(self.shape)}, "
                f"found {array.dtype.name}{list(array.shape)}"
            )
        return array


class Recording(NamedTuple):
    api: "Api"
    recorder: _native.Recorder
    probes: list[tuple[str, str]]


_recording: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")


def _argument(value: Any, what: str) -> Expression:
    return value if isinstance(value, str) else whole_number(value, what)


class Api:
    """A function for each instruction, with `debug`, `start_loop` and `end_loop`."""

    def __init__(self, instructions: Sequence[Mapping[str, Any]]) -> None:
        for number, fields in enumerate(instructions):
            names = fields["computational"] + fields["addressing"]
            setattr(self, fields["name"], self._caller(number, fields["name"], names))

    def __getattr__(self, name: str) -> Callable[..., None]:
        raise NoSuchInstructionError(f"there is no instruction {name!r}, but {quoted(vars(self))}")

    def debug(self, prefix: str = "", data: str = "") -> None:
        """Print a buffer, a part of one such as "rows[3]", or a register, when a run gets here."""
        recording = self._current()
        recording.recorder.probe(len(recording.probes))
        recording.probes.append((prefix, data))

    def start_loop(
        self, name: str, start: Expression, end: Expression, step: Expression = 1
    ) -> None:
        """Repeat the calls up to `end_loop`. Their arguments may be text such as "16 * %name"."""
        bounds = [_argument(bound, f"a bound of the loop {name!r}") for bound in (start, end, step)]
        self._current().recorder.start_loop(str(name).removeprefix("%"), *bounds)

    def end_loop(self) -> None:
        self._current().recorder.end_loop()

    def _current(self) -> Recording:
        recording = _recording.get(None)
        if recording is None or recording.api is not self:
            raise Error(
                "an instruction can be called only in a function under its oracle's @kernel"
            )
        return recording

    def _caller(self, number: int, name: str, names: list[str]) -> Callable[..., None]:
        wanted = set(names)

        def call(*positional: Any, **named: Any) -> None:
            given = {**dict(zip(names, positional, strict=False)), **named} if positional else named
            if given.keys() != wanted or len(positional) + len(named) != len(names):
                raise Error(f"instruction {name!r} takes {quoted(names)}, but got {quoted(given)}")
            values = [given[attribute] for attribute in names]
            recorder = self._current().recorder
            try:
                if not all(type(value) is int and abs(value) < 2**63 for value in values):
                    values = [_argument(given[each], each) for each in names]
                recorder.call(number, values)
            except Error as error:
                raise Error(f"instruction {name!r}: {error}") from None

        return call


class NoSuchInstructionError(Error, AttributeError):
    pass


class SimulatedKernel:
    """A function under `Oracle.kernel`. Call it with a mode, and the result with the inputs.

    "fsim-compile" prepares it, and gives (the inputs' specifications, milliseconds).
    "fsim" runs it, and gives (outputs, milliseconds).
    "trace" gives each call that a run makes, as text.
    "cost" gives the sum of the calls' costs, and "counts" also counts cycles, calls and bytes.
    """

    def __init__(
        self,
        oracle: "Oracle",
        function: Callable[[], object],
        memory_bytes: int,
        specifications: Mapping[str, Specifications],
    ) -> None:
        self._oracle, self._function, self._memory_bytes = oracle, function, memory_bytes
        self._specifications = list(specifications["input"])
        self._inputs, self._outputs, constants = (
            [Placed.read(each, f"{role} {position}") for position, each in enumerate(given)]
            for role, given in specifications.items()
        )
        self._constants = []
        for position, placed in enumerate(constants):
            what = f"constant {position}"
            try:
                value = np.array(specifications["constant"][position]["value"], placed.dtype)
                self._constants.append((placed, np.broadcast_to(value, placed.shape).copy()))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise Error(f'{what} needs a "value" of its shape and type: {error}') from None
        self._recording: Recording | None = None
        self._strays: list[str] | None = None
        self._latest: _native.Machine | None = None

    def __call__(self, mode: str) -> Callable[..., Any]:
        modes: dict[str, Callable[..., Any]] = {
            "fsim-compile": self._prepare,
            "fsim": self._run,
            "trace": self._trace,
            "cost": lambda *inputs: self._simulate("count")[1]["cost"],
            "counts": lambda *inputs: self._simulate("time")[1],
        }
        if mode not in modes:
            raise Error(f"unknown mode {mode!r}: there are {quoted(modes)}")
        return modes[mode]

    def inspect(self, data: str) -> Any:
        """A buffer, a part of one such as "rows[0:4]", or a register, after the latest run."""
        if self._latest is None:
            raise Error('there is nothing to inspect before a run in the mode "fsim"')
        return self._oracle._look(self._latest, data)

    def _prepare(self) -> tuple[Specifications, float]:
        start = time.perf_counter()
        self._simulate("prepare")
        return self._specifications, 1e3 * (time.perf_counter() - start)

    def _run(self, *inputs: Any) -> tuple[list[Array], float]:
        if len(inputs) != len(self._inputs):
            raise Error(f"expected {len(self._inputs)} inputs, found {len(inputs)}")
        start = time.perf_counter()
        machine, _ = self._simulate("run", inputs)
        self._latest = machine
        outputs = [machine.read(*placed) for placed in self._outputs]
        return outputs, 1e3 * (time.perf_counter() - start)

    def _trace(self, *inputs: Any) -> list[str]:
        calls: list[str] = []
        self._simulate("count", on_call=calls.append)
        return calls

    def _recorded(self) -> Recording:
        if self._recording is None:
            recording = Recording(self._oracle.api, _native.Recorder(), [])
            token = _recording.set(recording)
            try:
                self._function()
            finally:
                _recording.reset(token)
            self._recording = recording
        return self._recording

    def _simulate(
        self, mode: str, inputs: Sequence[Any] = (), on_call: Callable[[str], None] | None = None
    ) -> tuple[_native.Machine, dict[str, Any]]:
        recording = self._recorded()
        core = self._oracle._core
        machine = _native.Machine(core, self._memory_bytes)
        for placed in self._outputs:
            machine.read(*placed)
        for placed, value in self._constants:
            machine.write(placed.address, [value])
        for position, placed in enumerate(self._inputs):
            if mode == "run":
                machine.write(
                    placed.address, [placed.conform(inputs[position], f"input {position}")]
                )
            else:
                machine.define(placed.address, math.prod(placed.shape) * placed.dtype.itemsize)

        def show(number: int) -> None:
            prefix, data = recording.probes[number]
            print(f"{prefix}: {self._oracle._look(machine, data)}")

        strays: list[str] = []
        # Addresses do not depend on data, so every run has the stray reads of the first.
        on_stray = strays.append if self._strays is None else None
        on_probe = show if mode == "run" else None
        counts = json.loads(
            core.simulate(recording.recorder, machine, mode, on_stray, on_call, on_probe)
        )
        if self._strays is None:
            self._strays = strays
        for text in self._strays if mode == "run" else ():
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        return machine, counts


class Oracle:
    """The simulator of a description, made by `generate_oracle`."""

    def __init__(self, core: _native.Accelerator, parts: dict[str, Any]) -> None:
        self._core = core
        self._buffers = ["d0", *(memory["name"] for memory in parts["memories"])]
        self._registers = [name for name, _ in parts["registers"]]
        self.api = Api(parts["instructions"])

    def kernel(
        self,
        hbm: int,
        input: Specifications = (),
        output: Specifications = (),
        constant: Specifications = (),
    ) -> Callable[[Callable[[], object]], SimulatedKernel]:
        """Decorate a function that calls `api`, with the bytes of main memory and what lies there.

        A tensor is {"addr": ..., "shape": ..., "dtype": ...}, and a constant also has a "value".
        """
        roles = {"input": input, "output": output, "constant": constant}
        specifications = {role: listed(given, role) for role, given in roles.items()}
        size = whole_number(hbm, "hbm")
        return lambda function: SimulatedKernel(self, function, size, specifications)

    def set_simulation_backend(self, backend: str) -> None:
        """Accepted for TAIDL's sake. The simulator runs on the CPU."""
        if str(backend).upper() != "CPU":
            raise Error(f"the simulator runs on the 'CPU', not on {backend!r}")

    def _look(self, machine: _native.Machine, data: str) -> Any:
        name, _, indices = str(data).strip().removeprefix("@s.").partition("[")
        if name in self._registers and name not in self._buffers:
            return machine.registers[self._registers.index(name)]
        if name not in self._buffers:
            raise Error(
                f"cannot show {data!r}: there are {quoted(self._buffers + self._registers)}"
            )
        try:
            index = []
            for part in re.split(r",|\]\s*\[", indices.removesuffix("]")) if indices else []:
                bounds = [int(bound) if bound.strip() else None for bound in part.split(":")]
                index.append(slice(*bounds) if ":" in part else bounds[0])
            return machine.buffer(self._buffers.index(name))[tuple(index)]
        except (ValueError, IndexError, TypeError) as error:
            raise Error(f"cannot show {data!r}: {error}") from None
