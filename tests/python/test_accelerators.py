"""The compiler that a description gives."""

import gc
import re
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accelerator_models as models
import sessile
from random_accelerators import SIZE, SUM, TILE_BYTES, RandomGraph, RandomUnit
from sessile.isa import Accelerator, generate_oracle, programs
from sessile.isa.accelerators import amx, attention_unit, gemmini, tpu, vnni
from support import ROOT, assert_same, interpret, parse_model, relative_error


def integers(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(-128, 128, shape).astype(dtype)


def check(text, unit, inputs, **tolerances):
    model = sessile.compile(text, target=unit)
    assert_same(model.run(inputs), interpret(text, inputs), **tolerances)
    return model


def plain_unit(rows=64):
    """As TAIDL alone can say it: no strides, and one buffer for each type."""
    unit = Accelerator("Plain")
    unit.add_data_model("bytes", [rows, 8], [], "s8")
    unit.add_data_model("sums", [16, 8], [], "s32")
    sizes, tile = ["@c.m", "@c.n"], "`@c.m`,`@c.n`"
    for buffer, element, width in (("bytes", "s8", 1), ("sums", "s32", 4)):
        ports = [["d0", ["@a.address"], [f"@c.m * @c.n * {width}"]], [buffer, ["@a.row", 0], sizes]]
        for name, (source, target) in (("load", ports), ("store", ports[::-1])):
            move = unit.add_instruction(
                f"{name}_{buffer}", ["m", "n"], ["address", "row"], "4 + @c.m"
            )
            move.set_inputs([source])
            move.set_outputs([target])
            move.add_semantics(f"ENTRY {{ %tile = {element}[{tile}] parameter(0); }}")
    left, right = ["bytes", ["@a.a", 0], ["@c.m", "@c.k"]], ["bytes", ["@a.b", 0], ["@c.k", "@c.n"]]
    sums = [["sums", [f"@a.{name}", 0], sizes] for name in "abc"]
    for name, extra, inputs, lines in (
        ("multiply", ["k"], [left, right], "a = s8[`@c.m`,`@c.k`] parameter(0)\n"
         f"b = s8[`@c.k`,`@c.n`] parameter(1)\nc = T dot(a, b), {models.DOT}"),
        ("add", [], sums[:2], "a = T parameter(0)\nb = T parameter(1)\nc = T add(a, b)"),
    ):  # fmt: skip
        instruction = unit.add_instruction(name, ["m", "n", *extra], list("abc"), cost="@c.m")
        instruction.set_inputs(inputs)
        instruction.set_outputs(sums[2:])
        instruction.add_semantics(f"ENTRY {{ {lines} }}".replace(" T ", f" s32[{tile}] "))
    return unit


UNITS = {
    "gemmini": (gemmini(), "s8", "s32", 50),
    "small gemmini": (gemmini(4), "s8", "s32", 30),
    "amx": (amx(), "s8", "s32", 90),
    "tpu": (tpu(), "s8", "s32", 40),
    "vnni": (vnni(), "s8", "s32", 40),
    "attention": (attention_unit(), "bf16", "bf16", 40),
    "plain": (plain_unit(), "s8", "s32", 30),
    "cramped": (plain_unit(rows=16), "s8", "s32", 30),
}


@pytest.mark.parametrize("name", UNITS)
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_agree_with_the_interpreter_and_offload_every_product(name, seed):
    unit, *settings = UNITS[name]
    graph = RandomGraph(seed, *settings)
    report = check(graph.text, unit, graph.inputs, rtol=0, atol=0).report()
    assert [entry for entry in report["host_ops"] if "dot" in entry["op"]] == []


@pytest.mark.parametrize("seed", range(60))
def test_whatever_random_instructions_compute_is_compiled(seed):
    random = RandomUnit(seed)
    calls, text, addresses = random.program(inputs=3, length=40)
    oracle = generate_oracle(random.unit)

    def tiles(addresses):
        return [{"addr": each, "shape": (SIZE, SIZE), "dtype": np.int32} for each in addresses]

    @oracle.kernel(
        hbm=8192, input=tiles(range(0, 3 * TILE_BYTES, TILE_BYTES)), output=tiles(addresses)
    )
    def kernel():
        for name, arguments in calls:
            getattr(oracle.api, name)(**arguments)

    inputs = list(integers(3, SIZE, SIZE, dtype=np.int32))
    model = check(text, random.unit, inputs)
    assert_same(model.run(inputs), kernel("fsim")(*inputs)[0])
    assert model.report()["host_ops"] == []


def test_an_operand_in_place_does_not_overwrite_the_sum_so_far():
    unit = RandomUnit(464).unit
    unit._parts["instructions"] = [
        each
        for each in unit._parts["instructions"]
        if each["name"] in ("d0_to_b0", "b0_to_d0", "add")
    ]
    text = f"""{SUM}ENTRY main {{
        x = s32[6,4,4] parameter(0)
        zero = s32[] constant(0)
        ROOT y = s32[4,4] reduce(x, zero), dimensions={{0}}, to_apply=sum
    }}"""
    assert check(text, unit, [integers(6, 4, 4, dtype=np.int32)]).report()["host_ops"] == []


def vector_unit(regions, rows=8):
    """`regions` gives the starts in its buffer for an address. A register holds the length."""
    unit = Accelerator("Vectors")
    unit.add_data_model("v", [64, 16], [], "s32")
    unit.add_initial_state("n", 8)
    unit.add_instruction(
        "set", ["n"], [], 1, update=["@s.n = @c.n"], constraints=["1 <= @c.n <= 8"]
    )
    tile = f"s32[{rows},`@s.n`]"
    memory = ["d0", ["@a.address"], [rows, "4 * @s.n"], ["@a.stride", 1]]
    x, y, to = (["v", regions(name), [rows, "@s.n"]] for name in ("x", "y", "to"))
    both = f"x = {tile} parameter(0)\ny = {tile} parameter(1)\nROOT z = {tile} subtract(x, y)"
    for name, inputs, output, text in [
        ("load", [memory], to, f"ROOT x = {tile} parameter(0)"),
        ("store", [x], memory, f"ROOT x = {tile} parameter(0)"),
        ("subtract", [x, y], to, both),
    ]:
        addresses = re.findall(r"@a\.(\w+)", str([inputs, output]))
        instruction = unit.add_instruction(name, [], list(dict.fromkeys(addresses)), 1)
        instruction.set_inputs(inputs)
        instruction.set_outputs([output])
        instruction.add_semantics(f"ENTRY main {{\n{text}\n}}")
    return unit


@pytest.mark.parametrize("shape", [(8, 8), (13, 21), (16, 5), (3, 17)])
@pytest.mark.parametrize(
    ("regions", "is_enough"),
    [
        (lambda name: [f"@a.{name}", 0], True),
        (lambda name: [0, f"@a.{name}"], True),
        # Both operands would have to lie in one place.
        (lambda name: [0, 0], False),
    ],
)
def test_operands_keep_apart_wherever_their_addresses_are(regions, is_enough, shape):
    tile = f"s32[{shape[0]},{shape[1]}]"
    text = f"ENTRY main {{\na = {tile} parameter(0)\nb = {tile} parameter(1)\n"
    text += f"ROOT c = {tile} subtract(a, b) }}"
    model = check(text, vector_unit(regions), list(integers(2, *shape, dtype=np.int32)))
    assert (model.report()["host_ops"] == []) == is_enough


def test_code_is_deterministic_and_does_not_grow_with_the_tensors():
    def assembly(*sizes):
        (program,) = programs(sessile.compile(models.product(*sizes), target=gemmini()))
        return program.assembly

    assert assembly(300, 200, 100) == assembly(300, 200, 100)
    assert assembly(1500, 1000, 500).count("\n") < 40


def test_operands_stay_resident_and_chains_stay_on_chip():
    rows, widths = 90, (40, 70, 20)
    inputs = [integers(rows, 40), integers(40, 70), integers(70, dtype=np.int32)]
    inputs += [integers(70, 20), integers(20, dtype=np.int32)]
    report = check(models.perceptron(rows, widths), gemmini(), inputs).report()
    assert (report["host_ops"], report["copies"]) == ([], [])
    counts = report["accelerator"]
    assert counts["bytes_written"]["d0"] == rows * widths[-1]
    # A bias is read again for each row, with a stride of zero.
    biases = 4 * rows * sum(widths[1:])
    assert (
        counts["bytes_read"]["d0"] == sum(each.size for each in inputs if each.ndim == 2) + biases
    )


def test_views_fold_into_loads_and_stores():
    text = """ENTRY main {
        x = s8[40,96] parameter(0)
        keys = s8[3,50,32] parameter(1)
        some = s8[20,96] slice(x), slice={[0:40:2],[0:96]}
        split = s8[20,3,32] reshape(some)
        heads = s8[3,20,32] transpose(split), dimensions={1,0,2}
        scores = s32[3,20,50] dot(heads, keys), lhs_batch_dims={0}, rhs_batch_dims={0},
            lhs_contracting_dims={2}, rhs_contracting_dims={2}
        ROOT rows = s32[20,3,50] transpose(scores), dimensions={1,0,2}
    }"""
    report = check(text, gemmini(), [integers(40, 96), integers(3, 50, 32)]).report()
    assert [kernel["name"] for kernel in report["kernels"]] == ["program0"]
    assert report["workspace_bytes"] == 0


@pytest.mark.parametrize("unit", ["gemmini", "amx", "vnni", "plain"])
@pytest.mark.parametrize(
    ("channels", "filters", "window", "result"),
    [
        (20, "s8[24,20,3,3]", "window={size=3x3 pad=1_1x1_1}", "24,9,11"),
        (3, "s8[8,3,5,5]", "window={size=5x5 stride=2x2 pad=2_2x2_1}", "8,5,5"),
        (8, "s8[6,4,2,3]", "window={size=2x3 rhs_dilate=2x2}, feature_group_count=2", "6,7,7"),
    ],
)
def test_convolutions_are_window_views(unit, channels, filters, window, result):
    text = f"""ENTRY main {{
        x = s8[2,{channels},9,11] parameter(0)
        w = {filters} parameter(1)
        ROOT y = s32[2,{result}] convolution(x, w), {window}, dim_labels=bf01_oi01->bf01
    }}"""
    inputs = [integers(2, channels, 9, 11), integers(*map(int, re.findall(r"\d+", filters[2:])))]
    model = check(text, UNITS[unit][0], inputs)
    # VNNI needs one operand unsigned, which the host sees to.
    assert [each for each in model.report()["host_ops"] if "part_of" not in each] == []
    if unit == "gemmini":
        padded = 2 * channels * 13 * 15
        assert max(np.prod(each.shape) for each in programs(model)[0].inputs) <= padded


def test_a_product_with_two_uses_is_computed_once():
    text = f"""ENTRY main {{
        a = s8[40,64] parameter(0)
        b = s8[64,32] parameter(1)
        c = s32[40,32] dot(a, b), {models.DOT}
        sine = f32[40,32] convert(c)
        d = s8[40,32] convert(sine)
        ROOT all = (s32[40,32], s8[40,32], s8[40,64], s32[40,32]) tuple(c, d, a, c)
    }}"""
    inputs = [integers(40, 64), integers(64, 32)]
    model = check(text, gemmini(), inputs)
    assert model.report()["kernels"][0]["flops"] == 2 * 40 * 64 * 32
    first = model.run(inputs)
    kept = [each.copy() for each in first]
    model.run([-each for each in inputs[:1]] + inputs[1:])
    assert_same(first, kept)
    assert not np.shares_memory(first[0], first[3])
    assert not np.shares_memory(first[2], inputs[0])


def test_reasons_tell_what_is_impossible_from_what_was_not_found():
    def reason(text, unit, inputs):
        (entry,) = check(text, unit, inputs).report()["host_ops"]
        assert entry["op"].startswith("dot_general")
        return entry["reason"]

    inputs = [integers(20, 8), integers(8, 8)]
    floats = [each.astype(np.float16) / 64 for each in inputs]
    assert (
        reason(models.product(20, 8, 8, "f16 f16 f32"), gemmini(), floats)
        == "no instruction gives float32"
    )
    wide = [each.astype(np.int32) for each in inputs]
    assert reason(models.product(20, 8, 8, "s32 s32 s32"), gemmini(), wide).startswith(
        "no sequence"
    )
    hurried = gemmini()
    hurried.search_budget = 3
    assert "ran out of its budget of 3" in reason(models.product(20, 8, 8), hurried, inputs)


def test_open_dimensions_and_threads():
    text = models.product(7, 24, 20).replace("[7,", "[?,")
    model, weights = sessile.compile(text, target=gemmini()), integers(24, 20)

    def run(rows):
        x = integers(rows, 24)
        assert_same(model.run([x, weights]), [x.astype(np.int32) @ weights])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [0, 1, 17, 40, 17, 1, 40]))
    assert model.report()["host_ops"] == []
    with pytest.raises(sessile.Error, match=r"input 'a': expected shape"):
        model.run([integers(3, 25), weights])


def test_sizes_that_depend_on_data_stay_on_the_host():
    source = parse_model(
        "float[16, 32] x, int64[1] n",
        "y",
        "h = Cast<to=16>(x); t = Transpose(h); p = MatMul(h, t); f = Cast<to=1>(p);"
        "s = Slice(f, [0], n); y = Relu(s)",
    )
    inputs = [integers(16, 32).astype(np.float32) / 64, np.array([5])]
    report = check(source, attention_unit(), inputs, rtol=1e-2).report()
    assert report["accelerator"]["calls"]["matmul"] == 1
    assert any("depends on data" in entry["reason"] for entry in report["host_ops"])


def test_what_needs_real_time_or_an_accelerator_is_refused():
    with pytest.raises(sessile.Error, match="stated costs"):
        sessile.compile(models.product(4, 4, 4), target=gemmini(), tune=True)
    with pytest.raises(sessile.Error, match="compiled for an accelerator"):
        programs(sessile.compile(models.product(4, 4, 4)))


@pytest.mark.parametrize("name", ["resnet18", "transformer_layer"])
def test_quantised_models_offload_every_product(name, tmp_path):
    path = tmp_path / "model.onnx"
    sizes = {"resnet18": {"size": 96}, "transformer_layer": {"length": 50, "width": 128}}
    inputs = getattr(models, name)(path, **sizes[name])
    model, on_cpu = sessile.compile(path, target=gemmini()), sessile.compile(path)
    # A rounding that falls the other way is one step of a byte.
    assert relative_error(model.run(inputs)[0], on_cpu.run(inputs)[0]) < 0.02
    report = model.report()
    assert [each for each in report["host_ops"] if re.match("Conv|MatMul|Gemm", each["op"])] == []
    offloaded = sum(kernel["flops"] for kernel in report["kernels"] if "cost" in kernel)
    # The accelerator could subtract zero points for the host, but at great cost.
    assert report["accelerator"]["cycles"] < offloaded / 100
    # Means and variances are the rest.
    assert 0.99 < offloaded / on_cpu.report()["least_flops"] <= 1


def test_a_jax_attention_function_runs_on_the_attention_unit():
    import jax

    import sessile.jax

    def attention(q, k, v):
        return jax.nn.softmax(jax.numpy.einsum("hqd,hkd->hqk", q, k) / 8) @ v

    inputs = list(np.random.default_rng(0).normal(size=(3, 2, 100, 64)).astype("bfloat16"))
    expected = np.asarray(attention(*[each.astype(np.float32) for each in inputs]))
    model = sessile.compile(jax.jit(attention).lower(*inputs).as_text(), target=attention_unit())
    report = model.report()
    assert report["host_ops"] == []
    assert report["accelerator"]["bytes_written"]["d0"] == inputs[0].nbytes
    (result,) = model.run(inputs)
    assert relative_error(result, expected) < 0.02
    sessile.jax.configure(target=(unit := attention_unit()))
    try:
        placed = jax.device_put(inputs, jax.devices("sessile")[0])
        jitted = jax.jit(attention)(*placed)
        assert [each.assembly for each in programs(unit)] == [programs(model)[0].assembly]
        with pytest.warns(UserWarning, match="the host runs it all"):
            jax.jit(jax.numpy.sin)(placed[0])
    finally:
        sessile.jax.configure()
    assert_same([np.asarray(jitted)], [result], 0, 0)


def test_torch_compile_and_kernels_take_an_accelerator():
    import torch

    unit = amx()
    torch.manual_seed(0)
    layers = torch.nn.Linear(40, 70), torch.nn.GELU(), torch.nn.Linear(70, 20)
    module, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(33, 40).bfloat16()
    with torch.no_grad():
        result = torch.compile(module, backend="sessile", options={"target": unit})(x)
        torch.testing.assert_close(result, module(x), atol=0.02, rtol=0.02)
        with pytest.warns(UserWarning, match="the host runs it all"):
            torch.compile(torch.nn.Tanh(), backend="sessile", options={"target": unit})(x)
    assert sum(each.counts["calls"]["tdpbf16ps"] for each in programs(unit)) > 0

    text = "function (A[M, K], B[K, N]) -> (C) { C[i, j : M, N] = +(A[i, k] * B[k, j]); }"
    a, b = integers(20, 30).astype("bfloat16"), integers(30, 10).astype("bfloat16")
    kernel = sessile.kernel(text, target=(unit := amx()))
    with pytest.raises(sessile.Error, match="before its first call"):
        programs(kernel)
    assert_same([kernel(a, b)], [sessile.kernel(text)(a, b)], 0, 0)
    assert "tdpbf16ps" in programs(kernel)[0].assembly
    with pytest.warns(UserWarning, match="the host runs it all"):
        kernel(a.astype(np.float64), b.astype(np.float64))
    assert programs(unit)
    del kernel
    gc.collect()
    assert programs(unit) == []


def test_the_sweep(tmp_path, monkeypatch, capsys):
    words = ["--arrays", "16", "64", "--scratchpads", "64", "--output", str(tmp_path / "sweep.png")]
    monkeypatch.setattr("sys.argv", ["sweep", *words])
    runpy.run_path(str(ROOT / "examples/accelerator_sweep.py"), run_name="__main__")
    small, large = re.findall(r"KiB +([\d,]+)  (\w+)", capsys.readouterr().out)
    assert (small[1], large[1]) == ("matrix", "load")
    assert int(small[0].replace(",", "")) > int(large[0].replace(",", ""))
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_tutorial(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/accelerator-tutorial.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert re.search(
        "Relu .* runs on the host: no instruction has the operation maximum",
        capsys.readouterr().out,
    )
