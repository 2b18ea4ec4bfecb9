"""What the tests of torch.compile share."""

import torch


def compiled(function, **options):
    return torch.compile(function, backend="sessile", fullgraph=True, **options)


def assert_close(actual, expected, **options):
    torch.testing.assert_close(
        actual, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, **options}
    )
