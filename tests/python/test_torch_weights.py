"""torch.compile packs weights once, and misses no write to them."""

import gc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from sessile._dynamo import weights
from torch_support import assert_close, compiled

pytestmark = [
    pytest.mark.filterwarnings("error:Sessile leaves"),
    pytest.mark.usefixtures("programs"),
]

CHANGES = {
    "in place": lambda model: model.weight.mul_(2),
    "one element through data": lambda model: model.weight.data[37, 11].add_(9),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(64, 64)),
    "new parameter": lambda model: setattr(model, "bias", nn.Parameter(torch.randn(64))),
    "state": lambda model: model.load_state_dict(nn.Linear(64, 64).state_dict()),
    "numpy": lambda model: model.weight.detach().numpy()[37, 11:12].fill(9),
    "compiled": lambda model: compiled(lambda w: w[37].zero_().sum())(model.weight),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_frozen_weights_follow_changes(change, programs):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    first, second = compiled(model), compiled(lambda x: model(x) + 0)
    first(x), second(x)
    assert [len(report["names"]) for report in programs] == [1, 1]
    CHANGES[change](model)
    for _ in range(weights.QUIET_CALLS + 2):
        assert_close([first(x), second(x)], [model(x)] * 2)
    assert len(programs[-1]["names"]) == 1


def from_checkpoint(model, folder):
    torch.save(model.state_dict(), folder / "weights")
    model.load_state_dict(torch.load(folder / "weights", mmap=True), assign=True)


def from_safetensors(model, folder):
    safetensors.torch.save_file(model.state_dict(), folder / "weights")
    model.load_state_dict(safetensors.torch.load_file(folder / "weights"), assign=True)


def from_array(model, array):
    array[:] = model.weight.numpy()
    model.weight = nn.Parameter(torch.from_numpy(array))
    return array


def from_written_file(model, folder):
    array = np.memmap(folder / "weights", np.float32, "w+", shape=(64, 64))
    array[:] = model.weight.numpy()
    model.weight = nn.Parameter(torch.from_file(str(folder / "weights"), size=4096).view(64, 64))
    return array


# Each may give an array on the weight's memory.
ORIGINS = {
    "checkpoint": from_checkpoint,
    "safetensors": from_safetensors,
    "NumPy's": lambda model, _: from_array(model, np.empty((64, 64), np.float32)),
    "a shared mapping": lambda model, folder: from_array(
        model, np.memmap(folder / "weights", np.float32, "w+", shape=(64, 64))
    ),
    "a file that is being written": from_written_file,
    "lent to NumPy": lambda model, _: model.weight.numpy(),
    "lent by DLPack": lambda model, _: np.from_dlpack(model.weight.requires_grad_(False)),
    "an alias lent by DLPack": lambda model, _: np.from_dlpack(model.weight.detach()),
    "shared memory": lambda model, _: model.share_memory() and None,
}


@pytest.mark.parametrize("origin", ORIGINS)
@torch.no_grad()
def test_no_write_to_foreign_memory_is_missed(origin, tmp_path):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    array, function = ORIGINS[origin](model, tmp_path), compiled(model)
    for step in range(3):
        for _ in range(weights.QUIET_CALLS + 2):
            assert_close(function(x), model(x))
        before = model(x)
        (model.weight.data if array is None else array)[37, 11 + step] = 9
        assert not torch.equal(model(x), before)


@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack])
@torch.no_grad()
def test_memory_that_is_lent_later_and_comes_back(lend, programs):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    function = compiled(model)
    function(x)
    array = lend(model.weight.detach())
    for step in range(3):
        for _ in range(weights.QUIET_CALLS + 2):
            assert_close(function(x), model(x))
        array[37, step] = 9
    del array
    for _ in range(50):
        assert_close(function(x), model(x))
    assert [len(report["names"]) for report in programs] == [1, 3, 2, 1]


@pytest.mark.parametrize("load", [from_checkpoint, from_safetensors])
@torch.no_grad()
def test_mapped_weights_are_constants_until_their_file_changes(load, tmp_path, programs):
    if any(str(tmp_path).startswith(each) for each in memory_file_systems()):
        pytest.skip("files in memory cannot be watched")
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    load(model, tmp_path)
    function = compiled(model)
    for _ in range(3):
        assert_close(function(x), model(x))
    assert [len(report["names"]) for report in programs] == [1]
    with (tmp_path / "weights").open("r+b") as file:
        file.seek(8192)
        file.write(bytes(64))
    assert_close(function(x), model(x))


def memory_file_systems():
    with open("/proc/self/mounts") as mounts:
        return [line.split()[1] for line in mounts if line.split()[2] == "tmpfs"]


@torch.no_grad()
def test_views_and_a_state_dict_leave_weights_constant(programs):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    state, view, function = model.state_dict(), model.weight.t(), compiled(model)
    for change in (lambda: None, lambda: state["bias"].add_(1), lambda: view.data[3].zero_()):
        change()
        assert_close(function(x), model(x))
    assert len(programs[0]["names"]) == 1


@torch.no_grad()
def test_weights_that_keep_changing_are_compiled_twice(programs):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    function = compiled(model)
    for _ in range(30):
        assert_close(function(x), model(x))
        model.weight.add_(0.1)
    assert len(programs) == 2


@torch.inference_mode()
def test_modules_share_a_graph_and_are_not_kept_alive():
    models, x = [nn.Linear(8, 8) for _ in range(3)], torch.randn(2, 8)
    function = compiled(lambda model, x: model(x))
    for _ in range(2):
        assert_close([function(model, x) for model in models], [model(x) for model in models])
    reference = weakref.ref(models.pop().weight)
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("scale_first", [False, True])
def test_int8_weights_stay_narrow_wherever_their_scales_are(programs, scale_first):
    layer = torch.nn.Module()
    layer.register_buffer("codes", torch.randint(-128, 128, (256, 512), dtype=torch.int8))
    layer.register_buffer("scales", torch.rand(256) / 128)

    def project(x):
        if scale_first:
            return x @ (layer.codes.float() * layer.scales[:, None] * layer.scales[0]).T
        return x @ layer.codes.float().T * layer.scales

    x = torch.randn(3, 512)
    with torch.no_grad():
        assert_close(compiled(project)(x), project(x))
    assert layer.codes.nbytes <= programs[0]["weight_bytes"] < 1.2 * layer.codes.nbytes
