"""Workers on the nodes of a Ray cluster."""

import contextlib
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import sessile
from sessile._devices import describe_device
from sessile._error import Error
from sessile._source import ModelSource
from sessile._tune.measurement import Job
from sessile._tune.worker import LocalWorker, LostError, Worker

LONGEST_START_SECONDS = 120


class TuningActor:
    """Runs on a node, which need not share a file system with the tuner."""

    def load(self, job: Job, files: dict[str, bytes], version: str) -> str | Error:
        if version != sessile.__version__:
            return Error(f"a node has Sessile {sessile.__version__}, but the tuner has {version}")
        self.folder = tempfile.TemporaryDirectory(prefix="sessile-model-")
        paths = [Path(self.folder.name, name) for name in files]
        for path, contents in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        if paths and isinstance(source := job.recipe.source, ModelSource):
            source = source._replace(path=os.fsencode(paths[0]), stamps=())
            job = job._replace(recipe=job.recipe._replace(source=source))
        try:
            self.worker = LocalWorker(job)
        except Error as error:
            return error
        return self.worker.device

    def call(self, *request: Any) -> Any:
        try:
            return self.worker.call(*request)
        except Error as error:
            return error

    def close(self) -> None:
        self.worker.close()
        self.folder.cleanup()


class RemoteWorker:
    def __init__(self, node: str, resources: dict[str, int], load: Sequence[Any]) -> None:
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        self.actors = ray.remote(TuningActor).options(scheduling_strategy=strategy, **resources)
        self.load = load
        self.device = ""
        self.is_closed = False
        self.start()

    def start(self) -> None:
        self.actor = self.actors.remote()
        self.loaded = self.actor.load.remote(*self.load)

    def wait(self) -> None:
        self.device = self.fetch(self.loaded, LONGEST_START_SECONDS)

    def call(self, seconds: float | None, method: str, *arguments: Any) -> Any:
        try:
            self.wait()
            return self.fetch(self.actor.call.remote(seconds, method, *arguments), None)
        except LostError:
            if not self.is_closed:
                ray.kill(self.actor)
                self.start()
            raise

    @staticmethod
    def fetch(reference: Any, seconds: float | None) -> Any:
        try:
            answer = ray.get(reference, timeout=seconds)
        except ray.exceptions.RayError as error:
            raise LostError(f"a Ray worker was lost: {error}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def close(self) -> None:
        self.is_closed = True
        ray.wait([self.actor.close.remote()], timeout=1)
        ray.kill(self.actor)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    # Ray would start a cluster, which reports usage and asks cloud servers where it runs.
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address.strip() in ("", "local"):
        raise Error("--ray joins a running cluster: give its HOST:PORT, or 'auto'")
    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise Error(f"cannot join the Ray cluster at {address!r}: {error}") from None
    try:
        # Ray tells of lost workers on standard output, which is for results.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ray.shutdown()


def start_workers(address: str, job: Job, stack: contextlib.ExitStack) -> list[Worker]:
    """As many as the nodes have room for, with this machine's device or else the commonest."""
    stack.enter_context(connected(address))
    resources = {"num_cpus": job.options["threads"]}
    if job.options["target"] == "cuda":
        resources = {"num_cpus": 1, "num_gpus": 1}
    load = ray.put(job), ray.put(files_of(job)), sessile.__version__
    workers = []
    for node in ray.nodes():
        offered = {f"num_{name.lower()}s": count for name, count in node["Resources"].items()}
        room = min(int(offered.get(name, 0)) // count for name, count in resources.items())
        for _ in range(room if node["Alive"] else 0):
            workers.append(RemoteWorker(node["NodeID"], resources, load))
            stack.callback(workers[-1].close)
    fault = f"no node offers {resources}: choose fewer --threads"
    for worker in workers:
        try:
            worker.wait()
        except Error as error:
            fault = str(error)
    devices = Counter(worker.device for worker in workers if worker.device)
    if not devices:
        raise Error(f"the Ray cluster at {address!r} cannot measure: {fault}")
    chosen = devices.most_common(1)[0][0]
    with contextlib.suppress(Error):
        own = describe_device(job.options["target"], job.options["threads"])
        chosen = own if own in devices else chosen
    return [worker for worker in workers if worker.device == chosen]


def files_of(job: Job) -> dict[str, bytes]:
    """The model's file and then its external data, by their paths from its folder."""
    source = job.recipe.source
    stamps = source.stamps if isinstance(source, ModelSource) else ()
    paths = [Path(os.fsdecode(path)) for path, _, _ in stamps]
    return {str(path.relative_to(paths[0].parent)): path.read_bytes() for path in paths}
