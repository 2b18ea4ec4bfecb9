"""Hands the search's candidates to workers, and records what wins."""

import contextlib
import importlib.util
import statistics
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from sessile import _native
from sessile._arrays import open_sizes, seeded_arrays
from sessile._devices import describe_device
from sessile._error import Error
from sessile._files import records_path
from sessile._model import Model, Observer, Schedules, compile_graph, make_options
from sessile._recipe import Recipe
from sessile._signature import Array, Signature
from sessile._tune import records
from sessile._tune.measurement import DUEL_ROUNDS, FEWEST_TURNS, Baseline, Duel, Job, Knobs
from sessile._tune.progress import Progress
from sessile._tune.worker import LocalWorker, LostError, Worker

OPEN_SIZE = 64
"""What the cost models take an open dimension to be."""
LONGEST_STAGE_SECONDS = 30
"""The search pauses this often to confirm and save its best, which an interruption then keeps."""
MOST_LOSSES = 3
"""A worker that is lost so often in a row is given up."""


def make_job(
    recipe: Recipe, signature: Signature, options: dict[str, Any], inputs: list[Array] | None
) -> Job:
    checked = make_options(signature, **options)
    switches = sorted(set(checked.donated)), checked.virtual_tensors, checked.fuse_contractions
    ports = signature.inputs
    shapes = ", ".join(f"{name}: {dtype.name}{list(shape)}" for name, dtype, shape in ports)
    by = [step.parameters for step in recipe.gradients]
    rounding = "bf16" if checked.bf16 else checked.tf32
    kernel = _native.digest_of(ascii((recipe.source.identity, by, shapes, switches, rounding)))
    threads = checked.threads or _native.default_threads()
    return Job(recipe, {**options, "threads": threads}, kernel[:16], shapes, inputs or [])


def compile_tuned(
    job: Job, graph: _native.Graph, seconds: float, observer: Observer | None
) -> Model:
    """Compile with the job's record. If it has none and there is time, make one first."""
    device = describe_device(job.options["target"], job.options["threads"])
    record = records.find_record(job.kernel, device)
    if record is None and seconds:
        ports = Signature(graph).inputs
        sizes = dict.fromkeys(open_sizes(ports, {}), OPEN_SIZE)
        tune(job._replace(inputs=job.inputs or list(seeded_arrays(ports, sizes).values())), seconds)
        record = records.find_record(job.kernel, device)
    schedules = records.schedules_of(record or {})
    model = compile_graph(graph, observer, schedules=schedules, **job.options)
    if record is not None:
        check_settings(record, schedules, model._compiled.knobs())
    return model


def check_settings(record: records.Record, schedules: Schedules, knobs: Knobs) -> None:
    for key, settings in schedules.items():
        for name, value in settings.items():
            knob = knobs.get(key, {}).get(name)
            if knob is None:
                records.complain(record, key, name, "the compiled kernels have no such knob")
            # The search itself leaves values past a range that another knob has narrowed.
            elif knob.value != value and record.get("pinned"):
                fault = f"expected {knob.least} to {knob.most}, found {value}"
                records.complain(record, key, name, fault)


def tune(job: Job, seconds: float, ray_address: str | None = None) -> dict[str, Any]:
    """Search, save the record, and give what `sessile tune --json` prints."""
    records.save_record(None)
    progress = Progress(seconds)
    with contextlib.ExitStack() as stack:
        # It is left last, when closing the workers has ended its threads' calls.
        pool = stack.enter_context(ThreadPoolExecutor(max_workers=1024))
        if ray_address is None:
            workers: list[Worker] = [LocalWorker(job)]
            stack.callback(workers[0].close)
        elif importlib.util.find_spec("ray") is None:
            raise Error("--ray needs Ray: install sessile[ray]")
        else:
            from sessile._tune.cluster import start_workers

            workers = start_workers(ray_address, job, stack)
        summary = {"records": records_path(), "workers": len(workers)}
        known = records.find_record(job.kernel, workers[0].device) or {}
        if known.get("pinned"):
            return {**summary, "record": known}
        tuning = Tuning(job, workers, pool, progress)
        tuning.run(records.schedules_of(known))
    return {
        **summary,
        "seconds": progress.elapsed,
        "candidates": tuning.trials,
        "failures": dict(tuning.failures),
        "lost_workers": tuning.losses,
        "record": tuning.record(),
    }


class Tuning:
    def __init__(
        self, job: Job, workers: list[Worker], pool: ThreadPoolExecutor, progress: Progress
    ) -> None:
        self.job, self.pool, self.progress, self.device = job, pool, progress, workers[0].device
        self.workers = dict.fromkeys(workers, 0)
        """With the number of times in a row that each was lost."""
        self.trials = self.losses = 0
        self.failures: Counter[str] = Counter()
        self.best: Schedules = {}
        self.challenger: Schedules = {}
        self.speedup = 1.0
        progress.show(0, 1)
        try:
            baseline: Baseline = self.call_any(None, "baseline")
        except Error as error:
            raise Error(
                f"cannot tune, as the default schedule fails on the example inputs: {error}"
            ) from None
        self.knobs = baseline.knobs
        self.search = _native.Search(baseline.knobs, baseline.launches, 0)
        runs = 2 * (FEWEST_TURNS + 1) * baseline.run_seconds
        self.time_limit = 5 + 5 * (baseline.compile_seconds + runs)
        self.trial_seconds = baseline.compile_seconds + runs
        self.duel_seconds = min(progress.seconds / 15, 3)
        self.duel_cost = self.duel_seconds + DUEL_ROUNDS * (baseline.compile_seconds + 2 * runs)

    def run(self, known: Schedules) -> None:
        self.challenge(known)
        end = self.progress.seconds - self.duel_cost - self.trial_seconds
        while self.progress.elapsed < end and not self.search.is_settled():
            pause = self.progress.elapsed + max(LONGEST_STAGE_SECONDS, 5 * self.duel_cost)
            self.search_until(pause if pause + 3 * self.duel_cost < end else end)
            self.challenge(self.search.best())
        records.save_record(self.record())
        self.progress.show(self.trials, self.speedup, is_last=True)

    def search_until(self, end: float) -> None:
        pending: dict[Future[Any], tuple[Worker, Schedules]] = {}
        while True:
            if self.progress.elapsed < end and not self.search.is_settled():
                for worker in self.workers.keys() - {worker for worker, _ in pending.values()}:
                    schedules = self.search.ask()
                    future = self.pool.submit(worker.call, self.time_limit, "trial", schedules)
                    pending[future] = worker, schedules
            if not pending:
                return
            for future in wait(pending, 0.25, FIRST_COMPLETED).done:
                self.collect(future, *pending.pop(future))
            self.progress.show(self.trials, self.speedup)

    def collect(self, future: Future[Any], worker: Worker, schedules: Schedules) -> None:
        try:
            self.search.tell(schedules, *future.result())
        except LostError as error:
            self.note_loss(worker, error)
            return
        except Error as error:
            self.search.reject(schedules)
            self.failures[str(error)] += 1
        self.workers[worker] = 0
        self.trials += 1

    def note_loss(self, worker: Worker, error: LostError) -> None:
        self.losses += 1
        self.workers[worker] += 1
        if self.workers[worker] == MOST_LOSSES:
            del self.workers[worker]
        if not self.workers:
            raise error

    def call_any(self, seconds: float | None, *request: Any) -> Any:
        while True:
            worker = min(self.workers, key=self.workers.__getitem__)
            try:
                return worker.call(seconds, *request)
            except LostError as error:
                self.note_loss(worker, error)

    def challenge(self, schedules: Schedules) -> None:
        """Keep the schedules if whole runs with them beat the best so far, beyond noise."""
        if not schedules or schedules == self.challenger:
            return
        self.challenger = schedules
        limit = self.duel_seconds + 4 * DUEL_ROUNDS * self.time_limit
        try:
            duel: Duel = self.call_any(limit, "duel", schedules, self.best, self.duel_seconds)
        except LostError:
            raise
        except Error as error:
            self.failures[str(error)] += 1
            return
        if not _native.wins(duel.challenger, duel.incumbent):
            return
        pairs = zip(duel.incumbent, duel.challenger, strict=True)
        self.speedup *= statistics.median(old / new for old, new in pairs)
        self.knobs = duel.knobs
        # A knob that its other settings have switched off would only mislead a reader.
        self.best = {
            key: {name: value for name, value in schedules.get(key, {}).items() if name in knobs}
            for key, knobs in duel.knobs.items()
        }
        records.save_record(self.record())

    def record(self) -> records.Record:
        return {
            "name": self.job.recipe.name,
            "kernel": self.job.kernel,
            "shapes": self.job.shapes,
            "device": self.device,
            "pinned": False,
            "speedup": round(self.speedup, 3),
            "schedules": {
                key: {name: self.best.get(key, {}).get(name, records.AUTOMATIC) for name in knobs}
                for key, knobs in self.knobs.items()
            },
        }


def describe(result: dict[str, Any]) -> str:
    record, path = result["record"], result["records"]
    if record.get("pinned"):
        return f"The record in {path} is pinned, so nothing was searched."
    lines = [f"Tried {result['candidates']} candidates in {result['seconds']:.0f} s."]
    lines += [f"{count} failed: {cause}" for cause, count in result["failures"].items()]
    if record["speedup"] > 1:
        lines.append(f"The best runs at {record['speedup']:.2f} times the speed of the default.")
    else:
        lines.append("None beat the default beyond noise.")
    return "\n".join([*lines, f"The record for {record['device']} is in {path}."])
