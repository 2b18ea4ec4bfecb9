"""Fourier transforms and complex numbers under torch.compile, against eager mode."""

import pytest
import torch

from torch_support import assert_close, compiled

pytestmark = [
    pytest.mark.filterwarnings("error:Sessile leaves"),
    pytest.mark.usefixtures("programs"),
]

fft = torch.fft


def rotate(x, z):
    turns = torch.polar(torch.ones_like(x[..., :6]), x[..., 6:])
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (6, 2))) * turns).flatten(-2)


FUNCTIONS = {
    "forward and back": lambda x, z: (fft.fft(z, n=7), fft.ifftn(z, norm="ortho"), fft.fft2(x)),
    "halves": lambda x, z: (fft.rfft(x, dim=1), fft.irfft2(z, (5, 9)), fft.hfft(z), fft.ihfft(x)),
    "filter": lambda x, z: fft.irfft(fft.rfft(x, 22) * z.conj() / (z.abs() + 1), 22)[..., :12],
    "spectrogram": lambda x, z: torch.stft(
        x.flatten(1), 16, window=x[0].flatten()[:16], return_complex=True
    ).abs(),
    "rotary": rotate,
    "arithmetic": lambda x, z: (
        z.exp() - x * 2j,
        1 / z + z.sqrt(),
        z.log().mean(1),
        z.angle(),
        z[0] @ z[1].mT,
    ),
    "movement": lambda x, z: (
        torch.cat([z.flip(0), torch.complex(x, -x), x], 1).roll(1, 2)[:, ::2].imag
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name):
    torch.manual_seed(0)
    leaves = [torch.randn(2, 5, 12), torch.randn(2, 12, 5, dtype=torch.complex64).mT]
    answers = []
    for function in compiled(FUNCTIONS[name]), FUNCTIONS[name]:
        inputs = [each.detach().requires_grad_() for each in leaves]
        results = function(*inputs)
        loss = sum((each.real + each.abs()).sin().sum() for each in results)
        answers.append((results, torch.autograd.grad(loss, inputs, materialize_grads=True)))
    assert_close(*answers, atol=1e-3)


def test_conjugated_strided_and_open_inputs():
    function = compiled(lambda z: fft.fft(z * z), dynamic=True)
    for rows in (3, 4):
        z = torch.randn(rows, 16, dtype=torch.complex128)
        for given in z[:, ::2], z[:, :8].conj(), z[:, :8].contiguous():
            assert_close(function(given), fft.fft(given * given), rtol=1e-12, atol=1e-12)


def test_a_complex_weight():
    layer = torch.nn.Linear(4, 3, bias=False, dtype=torch.complex64)
    z = torch.randn(2, 4, dtype=torch.complex64)
    with torch.no_grad():
        assert_close(compiled(layer)(z), layer(z))
