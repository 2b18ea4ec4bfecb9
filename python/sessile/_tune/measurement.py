"""Compiles, checks and times candidates. As a program, it does so for its parent."""

import pickle
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sessile import _native
from sessile._arrays import relative_error
from sessile._error import Error
from sessile._model import Model, Schedules, compile_graph
from sessile._recipe import Recipe
from sessile._signature import Array

Knobs = dict[str, dict[str, _native.Knob]]
Launches = list[tuple[list[str], float]]
Sample = TypeVar("Sample")

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
"""The largest relative error of an output against the default schedule's. Integers are exact."""
TRIAL_SECONDS = 0.05
TURN_SECONDS = 0.002
FEWEST_TURNS = 3
DUEL_ROUNDS = 3


class Job(NamedTuple):
    recipe: Recipe
    options: dict[str, Any]
    kernel: str
    """A digest of all that a record is for, but the device."""
    shapes: str
    inputs: list[Array]


class Baseline(NamedTuple):
    knobs: Knobs
    launches: Launches
    compile_seconds: float
    run_seconds: float


class Trial(NamedTuple):
    knobs: Knobs
    candidate: Launches
    usual: Launches


class Duel(NamedTuple):
    """Times of whole runs, in pairs."""

    knobs: Knobs
    challenger: list[float]
    incumbent: list[float]


class Bench:
    def __init__(self, job: Job) -> None:
        self.job = job
        start = time.perf_counter()
        self.graph = job.recipe.build()[0].with_fixed_draws()
        self.usual = self.compile({})
        self.compile_seconds = time.perf_counter() - start
        self.inputs = self.fresh_inputs()
        self.expected = self.usual.run(self.fresh_inputs())
        self.run_seconds = min(self.time(self.usual) for _ in range(2))

    def baseline(self) -> Baseline:
        launches = self.launches(self.usual, [self.usual._profile(self.inputs) for _ in range(3)])
        knobs = self.usual._compiled.knobs()
        return Baseline(knobs, launches, self.compile_seconds, self.run_seconds)

    def trial(self, schedules: Schedules) -> Trial:
        model = self.checked(schedules)
        turns = self.in_turns(
            lambda each: each._profile(self.inputs), model, self.usual, TRIAL_SECONDS, FEWEST_TURNS
        )
        own, usual = ([sample for turn in side for sample in turn] for side in turns)
        knobs = model._compiled.knobs()
        return Trial(knobs, self.launches(model, own), self.launches(self.usual, usual))

    def duel(self, challenger: Schedules, incumbent: Schedules, seconds: float) -> Duel:
        """Each round has new models, since where their memory lies changes their speed."""
        duel = Duel({}, [], [])
        for _ in range(DUEL_ROUNDS):
            models = self.checked(challenger), self.checked(incumbent)
            own, other = self.in_turns(self.time, *models, seconds / DUEL_ROUNDS, 2 * FEWEST_TURNS)
            duel.knobs.update(models[0]._compiled.knobs())
            duel.challenger.extend(map(statistics.median, own))
            duel.incumbent.extend(map(statistics.median, other))
        return duel

    def compile(self, schedules: Schedules) -> Model:
        return compile_graph(self.graph, schedules=schedules, **self.job.options)

    def fresh_inputs(self) -> list[Array]:
        overwritten = self.usual._signature.positions(self.job.options.get("donate", ()))
        return [
            array.copy() if position in overwritten else array
            for position, array in enumerate(self.job.inputs)
        ]

    def checked(self, schedules: Schedules) -> Model:
        model = self.compile(schedules)
        outputs = model.run(self.fresh_inputs())
        for name, actual, expected in zip(model.output_names, outputs, self.expected, strict=True):
            tolerance = TOLERANCES.get(expected.dtype.name)
            if np.array_equal(actual, expected):
                continue
            if tolerance is None or not relative_error(actual, expected) <= tolerance:
                raise Error(f"the output {name!r} differs from the default schedule's")
        return model

    def time(self, model: Model) -> float:
        if self.job.options["target"] != "cpu":
            # Copies to and from the device would drown the kernels.
            return sum(model._profile(self.inputs))
        start = time.perf_counter()
        model.run(self.inputs)
        return time.perf_counter() - start

    def in_turns(
        self,
        measure: Callable[[Model], Sample],
        first: Model,
        second: Model,
        seconds: float,
        fewest: int,
    ) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """The samples of each model's turns. A short run first wins the caches back, untimed."""
        repeats = int(TURN_SECONDS / max(self.run_seconds, 1e-5))
        turns: tuple[list[list[Sample]], list[list[Sample]]] = [], []
        deadline = time.perf_counter() + seconds
        while len(turns[0]) < fewest or time.perf_counter() < deadline:
            for side in (0, 1) if len(turns[0]) % 2 else (1, 0):
                samples = [measure((first, second)[side]) for _ in range(repeats + 1)]
                turns[side].append(samples[1:] or samples)
        return turns

    @staticmethod
    def launches(model: Model, profiles: list[list[float]]) -> Launches:
        keys = [list(kernel["schedules"]) for kernel in model.report()["kernels"]]
        return list(zip(keys, np.median(profiles, axis=0).tolist(), strict=True))


def serve(connection: Connection) -> None:
    """Take a job, then answer calls of the bench's methods with a result or an `Error`."""
    job, bench = pickle.loads(connection.recv_bytes()), None
    while True:
        method, *arguments = connection.recv()
        try:
            bench = bench or Bench(job)
            answer = getattr(bench, method)(*arguments)
        except (Error, RuntimeError, MemoryError) as error:
            answer = Error(str(error))
        connection.send(answer)


def main() -> None:
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()
