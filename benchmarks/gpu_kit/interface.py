"""Checks of how a model is called on a GPU: threads, errors, DLPack, streams and donation.

tests/python/test_cuda.py runs them too, and on the host shim where there is no GPU.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import sessile
from gpu_kit.checks import assert_close
from gpu_kit.evidence import Subject
from gpu_kit.tasks import Settings, SkippedError, Task
from sessile._arrays import open_sizes, seeded_arrays
from sessile._signature import Array, Signature
from sessile._source import read_graph

MODELS = {
    "doubled_rows": """(float[rows, 64] x, int64[count] at) => (float[count, 64] z) {
        y = Gather(x, at) z = Add(y, y) }""",
    "difference": """(float[1000] x, float[1000] square) => (float[1000] z) {
        y = Mul(x, x) z = Sub(y, square) }""",
    "expansion": "(float[1] x, int64[1] shape) => (float[?] y) { y = Expand(x, shape) }",
    "cache_update": """(float[rows, 8] cache, int64[1, 1] row, float[1, 8] entry)
        => (float[rows, 8] sums, float[rows, 8] updated) {
        negated = Neg(entry) updated = ScatterND(cache, row, negated)
        sums = Add(updated, entry) }""",
    "growing_cache": """(float[2, past, 8] cache, float[2, new, 8] entry)
        => (float[2, total, 8] negated, float[2, total, 8] grown) {
        grown = Concat <axis = 1> (cache, entry) negated = Neg(grown) }""",
}
"""In ONNX's text syntax."""


class Rig:
    """A target, with the folder that holds the models as files."""

    def __init__(self, target: str, folder: Path) -> None:
        self.target, self.folder = target, folder

    def compile(self, name: str, **options: Any) -> sessile.Model:
        return sessile.compile(self.folder / f"{name}.onnx", self.target, **options)

    def torch(self) -> Any:
        if self.target == "cuda":
            import torch

            if torch.cuda.is_available():
                return torch
        raise SkippedError("it needs PyTorch's tensors on a GPU")

    def to_gpu(self, array: Array, offset: int = 0) -> Any:
        """A copy, which starts `offset` elements after an aligned address."""
        padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
        return self.torch().from_numpy(padded).cuda()[offset:].view(array.shape)

    def from_gpu(self, tensor: Any) -> Array:
        return np.asarray(self.torch().from_dlpack(tensor).cpu())


Check = Callable[[Rig], None]
CHECKS: dict[str, tuple[Check, str]] = {}
"""Each with the model whose kernels a failure leaves."""


def _check(model: str = "doubled_rows") -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        CHECKS[check.__name__] = check, model
        return check

    return register


def _numbers(*shape: int) -> Array:
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def _assert_equal(outputs: list[Array], expected: list[Array]) -> None:
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual, wanted, 0, 0)


@contextlib.contextmanager
def _refusal(cause: str) -> Iterator[None]:
    try:
        yield
    except sessile.Error as error:
        assert cause in str(error), f"expected an error with {cause!r}, found: {error}"
    else:
        raise AssertionError(f"expected an error with {cause!r}")


@_check()
def sizes_change_and_threads_share_a_model(rig: Rig) -> None:
    model = rig.compile("doubled_rows")

    def run(rows: int) -> None:
        x, at = _numbers(rows, 64), np.arange(-rows, rows)
        held = [model.run([x * scale, at]) for scale in range(4)]
        for scale, outputs in enumerate(held):
            _assert_equal(outputs, [2 * scale * x[at]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(0, 300, 37)))


@_check("difference")
def a_product_is_rounded_before_a_subtraction(rig: Rig) -> None:
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    _assert_equal(rig.compile("difference").run([x, x * x]), [np.zeros_like(x)])


@_check()
def only_the_run_with_a_bad_index_fails(rig: Rig) -> None:
    model, x = rig.compile("doubled_rows"), _numbers(3, 64)
    with _refusal("index 3 is out of range"):
        model.run([x, np.array([0, 3])])
    _assert_equal(model.run([x, np.array([2])]), [2 * x[2:]])


@_check("expansion")
def too_little_memory_is_named(rig: Rig) -> None:
    if rig.target == "cpu":
        raise SkippedError("the host may promise memory that it lacks")
    model, x = rig.compile("expansion"), np.ones(1, np.float32)
    with _refusal("too little free memory"):
        model.run([x, np.array([2**38])])
    _assert_equal(model.run([x, np.array([3])]), [x.repeat(3)])


@_check()
def gpu_tensors_go_in_and_out(rig: Rig) -> None:
    model, x = rig.compile("doubled_rows"), _numbers(7, 64)
    for offset, count in (0, 5), (1, 5), (0, 0):
        at = np.arange(count) - 2
        held = [model.run([rig.to_gpu(x * scale, offset), rig.to_gpu(at)]) for scale in range(4)]
        for scale, (y,) in enumerate(held):
            assert y.__dlpack_device__() == (2, 0)
            _assert_equal([rig.from_gpu(y)], [2 * scale * x[at]])


@_check()
def bad_gpu_tensors_are_named(rig: Rig) -> None:
    model, x, at = rig.compile("doubled_rows"), np.ones((64, 64), np.float32), np.arange(3)
    for inputs, cause in [
        ([rig.to_gpu(x), at], "'at' is on the host"),
        ([rig.to_gpu(x.astype(np.float16)), rig.to_gpu(at)], "'x' must be float32, but is float16"),
        ([rig.to_gpu(x).T, rig.to_gpu(at)], "contiguous"),
        ([rig.to_gpu(x[:, :3]), rig.to_gpu(at)], "64"),
    ]:
        with _refusal(cause):
            model.run(inputs)


@_check("cache_update")
def a_donated_input_is_updated_in_place(rig: Rig) -> None:
    model = rig.compile("cache_update", donate=["cache"])
    assert model.report()["donations"] == [{"input": "cache", "output": "updated"}]
    row, entry, expected = np.array([[2]]), _numbers(1, 8), _numbers(5, 8)
    expected[2] = -entry
    cache = _numbers(5, 8)
    assert model.run([cache, row, entry])[1] is cache
    _assert_equal([cache], [expected])
    for offset in (0, 1) if rig.target == "cuda" else ():
        cache = rig.to_gpu(_numbers(5, 8), offset)
        sums, updated = model.run([cache, rig.to_gpu(row), rig.to_gpu(entry)])
        _assert_equal([rig.from_gpu(sums), rig.from_gpu(updated)], [expected + entry, expected])
        # A misaligned tensor is copied first.
        assert (updated is cache) == (offset == 0)
        _assert_equal([rig.from_gpu(cache)], [_numbers(5, 8) if offset else expected])


@_check("growing_cache")
def a_cache_grows_in_place(rig: Rig) -> None:
    torch, model = rig.torch(), rig.compile("growing_cache", donate=["cache"])
    expected = cache = torch.randn(2, 3, 8, device="cuda")
    addresses = set()
    for _ in range(100):
        entry, older = torch.randn(2, 1, 8, device="cuda"), cache
        negated, cache = model.run([cache, entry])
        expected = torch.cat([expected, entry], 1)
        assert torch.equal(cache, expected)
        assert torch.equal(negated, -expected)
        addresses.add(torch.as_tensor(cache).data_ptr())
    assert len(addresses) == 2
    model.run([older, -entry])
    assert torch.equal(cache, expected)


@_check()
def gpu_tensors_keep_their_stream_order(rig: Rig) -> None:
    torch, model = rig.torch(), rig.compile("doubled_rows")
    at = torch.arange(1024, device="cuda")
    torch.cuda.synchronize()
    for offset in (0, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            slow = torch.ones(8192, 8192, device="cuda")
            x = (slow @ slow).flatten()[offset : offset + 1024 * 64].view(1024, 64)
            (y,) = map(torch.from_dlpack, model.run([x, at]))
            assert y.is_cuda
            assert torch.equal(y, torch.full_like(x, 2 * 8192))


@_check()
def a_bad_index_on_the_gpu_is_reported_later(rig: Rig) -> None:
    if rig.target != "cuda":
        raise SkippedError("it needs tensors on a GPU")
    model, x = rig.compile("doubled_rows"), _numbers(3, 64)
    for waits in model.synchronize, lambda: model.run([x, np.array([2])]):
        model.run([rig.to_gpu(x), rig.to_gpu(np.array([0, 3]))])
        with _refusal("index 3 is out of range"):
            waits()
        waits()


class _Foreign:
    """Has nothing but DLPack, as the tensors of other frameworks do."""

    def __init__(self, tensor: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@_check()
def runs_on_gpu_tensors_do_not_wait(rig: Rig) -> None:
    torch, model = rig.torch(), rig.compile("doubled_rows")
    x, at = torch.randn(1024, 64, device="cuda"), torch.arange(1024, device="cuda")
    for wrap in (lambda each: each), _Foreign:
        with torch.cuda.stream(torch.cuda.Stream()):
            for cycles in 1, 1, 1, 2 * 10**8:
                torch.cuda.synchronize()
                scaled = x * cycles
                torch.cuda._sleep(cycles)
                y = torch.from_dlpack(model.run([wrap(scaled), wrap(at)])[0])
                is_idle = torch.cuda.current_stream().query()
                assert torch.equal(y, 2 * scaled)
                del y
            assert not is_idle


@_check()
def frozen_weights_follow_changes_and_calls_are_captured(rig: Rig) -> None:
    torch = rig.torch()
    layers = torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 8, 3)
    module, x = torch.nn.Sequential(*layers).cuda(), torch.randn(2, 8, 9, 9, device="cuda")
    compiled = torch.compile(module, backend="sessile")
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        for change in (lambda: None), (lambda: None), lambda: layers[0].weight.data.mul_(2):
            change()
            torch.testing.assert_close(compiled(x), module(x), rtol=1e-4, atol=1e-4)
        # These weights are frozen when the capture starts.
        module, graph = copy.deepcopy(module), torch.cuda.CUDAGraph()
        torch.compiler.reset()
        compiled = torch.compile(module, backend="sessile")
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        for _ in range(2):
            x.normal_()
            module[2].weight.neg_()
            graph.replay()
            torch.testing.assert_close(y, module(x), rtol=1e-4, atol=1e-4)


@_check()
def a_segment_without_inputs_stays_on_the_gpu(rig: Rig) -> None:
    torch = rig.torch()
    y = torch.compile(lambda: torch.arange(5, device="cuda") * 2, backend="sessile")()
    assert (y.is_cuda, y.tolist()) == (True, [0, 2, 4, 6, 8])


@_check()
def kernels_are_differentiated_on_gpu_tensors(rig: Rig) -> None:
    torch = rig.torch()
    text = "function (A[M, L], B[L, N]) -> (C) { C[i, j : M, N] = +(A[i, k] * B[k, j]); }"
    a, b = (torch.randn(40, 40, device="cuda", requires_grad=True) for _ in range(2))
    results = [sessile.kernel(text, target="cuda")(a, b), a @ b]
    found, wanted = ([c, *torch.autograd.grad(c.square().sum(), (a, b))] for c in results)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def run(task: Task, settings: Settings) -> None:
    CHECKS[task.case][0](Rig(task.engine, Path(settings.data, "models")))


def subject(task: Task, settings: Settings) -> Subject:
    graph = read_graph(Path(settings.data, "models", f"{CHECKS[task.case][1]}.onnx"))
    ports = Signature(graph).inputs
    inputs = seeded_arrays(ports, dict.fromkeys(open_sizes(ports, {}), 4))
    return Subject(graph, {"target": task.engine}, list(inputs.values()))
