"""The CUDA target. Most of these need a GPU, and those with tensors on it also need PyTorch.

Those of the interface also run on the host shim, in a process that takes it for NVIDIA's libraries.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sessile
from gpu_kit import interface
from gpu_kit.pack import write_interface_models
from gpu_kit.tasks import SkippedError
from gpu_tensors import HAS_GPU, IS_SHIM, ShimRig, needs_shim, shim_environment
from hazards import CASES
from sessile._cli import main
from support import SMALL_NETWORK, assert_same, parse_model
from test_operators import REFUSED, check, undisputed_cases

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
SQUARE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.multiply %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def run_on_shim(folder, program, *words, **versions):
    environment = shim_environment(folder, **versions)
    command = [sys.executable, "-c", program, *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(sessile.Error, match="NVIDIA driver"):
        sessile.compile(SMALL_NETWORK, target="cuda")


def test_source_is_emitted_without_a_gpu(tmp_path):
    folder = tmp_path / "kernels"
    assert main(["compile", str(SMALL_NETWORK), "--target", "cuda", "--emit", str(folder)]) == 0
    assert {path.name for path in folder.glob("*.cuh")} == {
        "sessile.cuh",
        "sessile_ptx.cuh",
        "sessile_groups.cuh",
    }
    assert "__global__" in (folder / "kernel_0.cu").read_text()


@pytest.mark.parametrize("flags", [[], ["--tf32"]])
def test_float32_products_use_tensor_cores_only_on_request(tmp_path, flags):
    path = tmp_path / "product.onnx"
    source = parse_model("float[256, 256] a, float[256, 256] b", "c", "c = MatMul(a, b)")
    path.write_bytes(source.SerializeToString())
    assert main(["compile", str(path), "--target", "cuda", "--emit", str(tmp_path), *flags]) == 0
    assert ("warp_product" in (tmp_path / "kernel_0.cu").read_text()) == bool(flags)


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "--target cuda"), (["--target", "cuda", "--architecture", "sm_75"], "sm_80 or newer")],
)
def test_emitting_refuses_other_targets(tmp_path, capsys, options, cause):
    assert main(["compile", str(SMALL_NETWORK), "--emit", str(tmp_path / "out"), *options]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_hazard(name):
    case = CASES[name]()
    outputs = sessile.compile(case.model, "cuda").run(case.feeds)
    assert_same(outputs, case.expected, case.rtol, case.atol)


@needs_gpu
def test_operators(record_property):
    def outcome(case):
        try:
            check(case, "cuda")
        except (sessile.Error, AssertionError, RuntimeError) as error:
            is_refusal = isinstance(error, sessile.Error) and "not supported" in str(error)
            return "refused" if is_refusal else f"{case.name}: {error}"
        return "passed"

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(outcome, undisputed_cases()))
    record_property("passed", outcomes.count("passed"))
    assert [text for text in outcomes if text not in ("passed", "refused")] == []
    assert outcomes.count("refused") <= len(REFUSED)


@needs_gpu
@pytest.mark.parametrize("name", interface.CHECKS)
def test_interface(name, tmp_path):
    write_interface_models(tmp_path)
    try:
        interface.CHECKS[name][0]((ShimRig if IS_SHIM else interface.Rig)("cuda", tmp_path))
    except SkippedError as reason:
        pytest.skip(str(reason))


@needs_shim
def test_the_shim_runs_the_checks_of_the_interface(tmp_path):
    start = "import pytest; pytest.main()"
    result = run_on_shim(tmp_path, start, __file__, "-q", "-k", "test_interface")
    assert "8 passed" in result.stdout, result.stdout + result.stderr


@needs_shim
@pytest.mark.parametrize(
    ("driver", "compilers", "outcome"),
    [
        (13000, (12, 13), "libnvrtc.so.13"),
        (13000, (12,), "libnvrtc.so.12"),
        (12040, (12, 13), "libnvrtc.so.12"),
        (12040, (13,), "supports CUDA 12.4, and cannot load the code of NVRTC 13.1"),
        (11080, (12,), "supports CUDA 11.8, and Sessile needs 12"),
    ],
)
def test_nvrtc_is_chosen_by_the_drivers_version(tmp_path, driver, compilers, outcome):
    program = f"""if True:
        import re, sys, sessile
        sys.path[:] = [path for path in sys.path if "site-packages" not in path]
        try:
            sessile.compile({SQUARE!r}, "cuda")
            print(*set(re.findall("libnvrtc.*", open("/proc/self/maps").read())))
        except sessile.Error as error:
            print(error)
    """
    result = run_on_shim(tmp_path, program, driver=driver, compilers=compilers)
    assert outcome in result.stdout, result.stdout + result.stderr
    assert result.stdout.count("libnvrtc") <= 1


@needs_shim
def test_a_segment_without_inputs_gives_gpu_tensors(tmp_path):
    program = """if True:
        import torch
        from torch.fx.experimental.proxy_tensor import make_fx
        from sessile._dynamo.partition import Partition
        traced = make_fx(lambda: torch.arange(5, device="meta") * 2, tracing_mode="fake")()
        for node in traced.graph.nodes:
            if "val" in node.meta and torch.is_tensor(node.meta["val"]):
                node.meta["val"].fake_device = torch.device("cuda", 0)
        module = Partition(traced).build(set(), {}, True)
        # PyTorch has no GPU to put the result on, and the shim's memory is the host's.
        empty, places = torch.empty, []
        torch.empty = lambda *shape, device, **more: places.append(device) or empty(*shape, **more)
        torch._C._cuda_getCurrentRawStream = lambda device: 0
        print(module([]).tolist(), places[-1])
    """
    result = run_on_shim(tmp_path, program)
    assert result.stdout == "[0, 2, 4, 6, 8] 0\n", result.stderr


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_attention_that_pytorch_picks_on_gpus_is_translated(kind, is_causal):
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    from sessile._dynamo.partition import Partition

    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    q, k, v, bias = torch.randn(4, 2, 3, 16, 16)
    mask = None if is_causal or kind == "flash" else bias
    more = () if kind == "flash" else (mask, False)
    attend = make_fx(
        lambda q, k, v: operator(q, k, v, *more, is_causal=is_causal)[0],
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )
    partition = Partition(attend(q, k, v))
    assert partition.refusals == {}
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
    torch.testing.assert_close(partition.build(set(), {}, True)([q, k, v]), expected)
