"""Complex numbers and FFTs, through JAX and as text, against JAX's own CPU platform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sessile
import sessile.jax

random = np.random.default_rng(0)
X = random.standard_normal((3, 10, 36), np.float32)
Z = (X + 1j * random.standard_normal(X.shape)).astype(np.complex64)
SPECIAL = np.complex64([0, -4, complex(-4, -0.0), 2j, -2j, 1e30 + 1e30j, 3e-30 - 4e-30j, 3 + 4j])


def filtered_power(x):
    spectrum = jnp.fft.rfft(x) * jnp.exp(1j * jnp.fft.rfftfreq(x.shape[-1]))
    return (jnp.fft.irfft(spectrum[..., :-3]) ** 3).sum() + jnp.abs(spectrum).mean()


def in_loops(z):
    def step(state, row):
        state = jax.lax.cond(row.real.sum() > 0, lambda: state * row, lambda: state.conj() + row)
        return state, state[::2]

    return jax.lax.scan(step, z[0, 0], z[1])


PROGRAMS = {
    "transforms": (lambda z: (jnp.fft.fft(z, 45, 1), jnp.fft.ifftn(z), jnp.fft.fftshift(z)), Z),
    "real transforms": (lambda x: (jnp.fft.rfft2(x), jnp.fft.rfft(x, 7), jnp.fft.fft(x)), X),
    "restoring": (lambda z: (jnp.fft.irfft(z), jnp.fft.irfft(z, 9), jnp.fft.irfft2(z)), Z),
    "convolution": (lambda x: jax.scipy.signal.fftconvolve(x[0], x[1, :4, :5]), X),
    "gradient": (jax.grad(filtered_power), X),
    "arithmetic": (lambda z: (z**2 / (z[0] - 2j), -z == z.conj(), jnp.angle(z), jnp.log(z)), Z),
    "special values": (
        lambda z: (jnp.abs(z), jnp.sqrt(z), z[1:] / z[:0:-1], z.astype(bool)),
        SPECIAL,
    ),
    "products": (lambda z: (z[0] @ z[1].conj().T, z.sum(1), z.cumsum(2), z * Z[0, 0]), Z),
    "indexing": (
        lambda z: (z[np.array([2, 0])], z.at[1, 2].add(1j), jnp.where(z.imag > 0, z, 1)),
        Z,
    ),
    "loops": (in_loops, Z),
}


def assert_close(outputs, expected):
    for actual, wanted in zip(outputs, jax.tree.leaves(expected), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        floor = 1e-5 * np.abs(np.asarray(wanted)).mean() if wanted.size > len(SPECIAL) else 0
        np.testing.assert_allclose(actual, wanted, 2e-5, floor)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_platform(name):
    function, argument = PROGRAMS[name]
    outputs = jax.tree.leaves(
        jax.jit(function)(jax.device_put(argument, jax.devices("sessile")[0]))
    )
    assert {output.device.platform for output in outputs} == {"sessile"}
    assert_close(outputs, jax.jit(function)(argument))


def test_strided_arrays_and_scalars_cross():
    for array in (Z.transpose(2, 0, 1)[::2], Z[0, 0, 0], Z[:0]):
        assert np.array_equal(jax.device_put(array, jax.devices("sessile")[0]) * 2, array * 2)


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
def test_text_has_the_parts_on_a_last_axis(dialect):
    function = jax.jit(lambda z: jnp.fft.ifft(z * jnp.repeat(Z[0, 0, :4], 9) + 2j).sum(0))
    (pairs,) = sessile.compile(function.lower(Z).as_text(dialect)).run([Z[..., None].view("f4")])
    assert_close([pairs.view(np.complex64)[..., 0]], function(Z))


def compile_on_complex(line, result):
    return sessile.compile(
        f"func.func @main(%z: tensor<3xcomplex<f32>>) -> {result} {{\n"
        "%one = stablehlo.constant dense<(1.0, 0.0)> : tensor<complex<f32>>\n"
        f"%y = {line} -> {result}\nreturn %y : {result}\n}}"
    )


@pytest.mark.parametrize("name", ["multiply", "maximum", "minimum"])
def test_a_reduction_that_mixes_the_parts_is_refused(name):
    line = (
        f"stablehlo.reduce(%z init: %one) applies stablehlo.{name} across dimensions = [0] "
        ": (tensor<3xcomplex<f32>>, tensor<complex<f32>>)"
    )
    with pytest.raises(sessile.Error, match="may only add"):
        compile_on_complex(line, "tensor<complex<f32>>")


def test_a_conversion_to_booleans_ignores_the_imaginary_part():
    model = compile_on_complex("stablehlo.convert %z : (tensor<3xcomplex<f32>>)", "tensor<3xi1>")
    assert model.run([np.float32([[-1, 0], [0, 1], [0, 0]])])[0].tolist() == [True, False, False]
