"""The PJRT plugin, as JAX and Keras use it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_models
import sessile.jax
from jax_programs import PLUGIN_PROGRAMS, PROGRAMS, flattened, floats
from sessile._devices import list_devices
from support import ROOT, assert_same, relative_error


def put(values):
    return jax.device_put(values, jax.devices("sessile")[0])


def run_python(code, **settings):
    environment = {**os.environ, **settings}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "benchmarks")
    finished = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished


@pytest.mark.parametrize("name", [*PROGRAMS, *PLUGIN_PROGRAMS])
def test_programs_agree_with_the_cpu_platform(name):
    function, *arguments = {**PROGRAMS, **PLUGIN_PROGRAMS}[name]
    function = flattened(function)
    outputs = function(*put(arguments))
    assert {output.device.platform for output in outputs} == {"sessile"}
    assert_same(list(map(np.asarray, outputs)), function(*arguments))


def test_a_transformer_and_its_gradient():
    logits, *arguments = jax_models.transformer(2, 40, 64, 4, 2)
    for function in map(flattened, (logits, jax_models.gradient_of(logits))):
        for actual, expected in zip(function(*put(arguments)), function(*arguments), strict=True):
            assert relative_error(np.asarray(actual), np.asarray(expected)) < 1e-5


def test_only_the_environment_chooses_the_platform():
    code = "import jax.numpy as jnp; x = jnp.arange(4.0) @ jnp.ones(4); print(x.device.platform, x)"
    assert run_python(code, JAX_PLATFORMS="").stdout == "cpu 6.0\n"
    chosen = run_python(code, JAX_PLATFORMS="sessile")
    assert (chosen.stdout, chosen.stderr) == ("sessile 6.0\n", "")


def test_importing_sessile_imports_no_framework():
    run_python(
        "import sys, sessile, sessile.jax; assert not {'jax', 'keras', 'torch'} & set(sys.modules)"
    )


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float64"]
)
def test_arrays_cross_unchanged(dtype):
    whole = np.arange(60).reshape(3, 4, 5).astype(dtype)
    with jax.enable_x64():
        for array in (
            whole,
            whole.T,
            whole[::-1, 1::2],
            whole[:0],
            whole[1, 2, 3],
            np.broadcast_to(whole[0, 0], (2, 5)),
        ):
            there = put(array)
            back = jax.device_put(jnp.copy(there), jax.devices("cpu")[0])
            assert_same(
                [np.asarray(there), np.asarray(back), np.asarray(put(back))], [array] * 3, 0, 0
            )


def test_donation_updates_in_place_and_spares_other_views():
    update = jax.jit(lambda cache, row, at: cache.at[at].set(row), donate_argnums=0)
    cache = put(np.zeros((64, 8), np.float32))
    address = cache.unsafe_buffer_pointer()
    updated = update(cache, np.ones(8, np.float32), 3)
    assert cache.is_deleted()
    assert updated.unsafe_buffer_pointer() == address
    view = np.asarray(updated)
    again = update(updated, np.ones(8, np.float32), 4)
    assert (view.sum(), again.sum()) == (8, 16)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        update(cache, np.ones(8, np.float32), 3)


def test_collectives_on_one_device():
    total = jax.pmap(lambda x: jax.lax.psum(x, "i") + 1, "i", devices=jax.devices("sessile"))
    assert total(np.ones((1, 2), np.float32)).tolist() == [[2, 2]]


def test_threads_share_an_executable():
    function = jax.jit(lambda x: (x @ x).sum())
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: float(function(put(np.full((8, 8), n, np.float32)))), range(40))
    assert list(sums) == [512 * n * n for n in range(40)]


def test_what_is_not_supported_is_named():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Sessile: .*not supported: rng_bit_gen"):
        jax.lax.rng_bit_generator(put(np.ones(4, np.uint32)), (3,))
    with pytest.raises(jax.errors.JaxRuntimeError, match="tanh: complex numbers are not supported"):
        jnp.tanh(put(np.ones(3, np.complex64)))


def test_the_target_can_be_chosen(target):
    function, x = jax.jit(lambda x: jnp.tanh(x @ x.T)), floats(5, 7)
    expected = function(x)
    try:
        sessile.jax.configure("opencl:99")
        with pytest.raises(jax.errors.JaxRuntimeError, match="opencl"):
            function(put(x))
        sessile.jax.configure(target, threads=1)
        assert_same([np.asarray(function(put(x)))], [expected])
    finally:
        sessile.jax.configure()


@pytest.mark.skipif(len(list_devices()) < 2, reason="needs a GPU target")
def test_the_gradient_of_long_attention_on_a_gpu():
    def loss(operands):
        return jnp.sin(jax.nn.dot_product_attention(*operands, is_causal=True)).sum()

    gradient = jax.jit(jax.grad(loss))
    operands = list(np.random.default_rng(0).standard_normal((3, 1, 256, 2, 16), np.float32))
    try:
        sessile.jax.configure(list_devices()[1]["target"])
        for actual, expected in zip(gradient(put(operands)), gradient(operands), strict=True):
            assert relative_error(np.asarray(actual), np.asarray(expected)) < 1e-5
    finally:
        sessile.jax.configure()


@pytest.mark.skipif(len(list_devices()) < 2, reason="needs a GPU target")
def test_arrays_stay_on_a_gpu_between_calls():
    update = jax.jit(lambda cache, row: cache.at[1].add(row), donate_argnums=0)
    start, row = floats(4, 8), put(np.ones(8, np.float32))
    try:
        sessile.jax.configure(list_devices()[1]["target"])
        first = update(put(start), row)
        seen, alias = np.array(first), jax.device_put(first, may_alias=False)
        last = update(update(first, row), row)
    finally:
        sessile.jax.configure()
    assert first.is_deleted()
    # The CPU takes over what the GPU left.
    assert_same(
        [np.asarray(alias), np.asarray(last - alias)[:, 0]], [seen, np.float32([0, 2, 0, 0])]
    )


def test_keras_trains_as_it_does_on_the_cpu_platform(tmp_path):
    code = "import json, jax_models; print(json.dumps(jax_models.train_digits(4)))"
    own, other = (
        json.loads(run_python(code, JAX_PLATFORMS=name, KERAS_HOME=str(tmp_path)).stdout)
        for name in ("sessile", "cpu")
    )
    assert own["accuracy"] > 0.95
    assert own["accuracy"] == pytest.approx(other["accuracy"], abs=0.01)
    assert own["loss"] == pytest.approx(other["loss"], rel=0.05)


def test_ctrl_c_in_a_long_loop_is_not_an_error_of_jax():
    code = """
import jax, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
count = jax.jit(lambda step: jax.lax.while_loop(lambda n: n < 9, lambda n: n + step, 0))
count(1)
try:
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    try:
        count(0).block_until_ready()
    except Exception:
        print("caught", end=" ")
except KeyboardInterrupt:
    print("interrupted", count(2))
"""
    assert run_python(code, JAX_PLATFORMS="sessile").stdout.endswith("interrupted 10\n")


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[4, 1], [1, 2]]])
def test_a_cholesky_factor_that_does_not_exist_is_all_nan(matrix):
    matrices = np.float32([matrix, np.eye(2)])
    assert_same([np.asarray(jnp.linalg.cholesky(put(matrices)))], [jnp.linalg.cholesky(matrices)])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_factorisations_neither_overflow_nor_underflow(scale):
    matrix = floats(5, 5) * np.float32(scale)
    for factorise in jnp.linalg.qr, jax.scipy.linalg.lu:
        for actual, expected in zip(factorise(put(matrix)), factorise(matrix), strict=True):
            assert relative_error(np.asarray(actual), np.asarray(expected)) < 1e-5


def test_a_layout_is_given_or_refused():
    from jax.experimental.layout import Format, Layout

    def double(order):
        x = put(floats(2, 3))
        return jax.jit(lambda x: 2 * x, out_shardings=Format(Layout(order), x.sharding))(x)

    assert double((0, 1)).format.layout.major_to_minor == (0, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="row-major"):
        double((1, 0))


def test_no_question_about_a_device_an_array_or_an_executable_ends_the_process():
    program = """
import contextlib, jax, jax.numpy as jnp
x = jnp.ones(3)
compiled = jax.jit(lambda x: x + 1).lower(x).compile()
device, executable = jax.devices()[0], compiled.runtime_executable()
assert jax.profiler.device_memory_profile()
for subject in (device, device.default_memory(), device.client, compiled, executable, x):
    for name in sorted(dir(subject), key=lambda name: "delete" in name):
        with contextlib.suppress(Exception):
            if not name.startswith("_") and callable(found := getattr(subject, name)):
                found()
"""
    run_python(program, JAX_PLATFORMS="sessile")


@pytest.mark.parametrize("ordered", [False, True])
def test_debug_print_shows_values_as_the_run_goes(capsys, ordered):
    def step(i, total):
        show = lambda: jax.debug.print("{} {z}", i, z=total * 1j, ordered=ordered)  # noqa: E731
        jax.lax.cond(i % 2 == 1, show, lambda: None)
        return total + i

    @jax.jit
    def function(x):
        jax.debug.print("start {} {}", x.astype(jnp.bfloat16), x > 1, ordered=ordered)
        jax.lax.fori_loop(0, 4, step, x[0])
        jax.debug.print("end", ordered=ordered)
        return x + 1

    for _ in range(2):
        assert function(put(np.float32([1, 2]))).tolist() == [2, 3]
        jax.effects_barrier()
        assert capsys.readouterr().out == "start [1 2] [False  True]\n1 1j\n3 4j\nend\n"


def test_an_error_in_a_debug_callback_ends_the_run():
    seen = []
    function = jax.jit(lambda x: jax.debug.callback(lambda v: seen.append(1 // int(v)), x) or x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        function(put(np.int32(0)))
    function(put(np.int32(1)))
    assert seen == [1]
