"""What the tests of torch.compile share."""

import pytest
import torch

from sessile._dynamo import backend, segment


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The reports of what is compiled, in order."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    backend._reported.clear()
    reports, compile_graph = [], segment.compile_graph

    def record(*arguments, **options):
        model = compile_graph(*arguments, **options)
        reports.append({**model.report(), "names": model.input_names})
        return model

    monkeypatch.setattr(segment, "compile_graph", record)
    return reports


def compiled(function, **options):
    return torch.compile(function, backend="sessile", fullgraph=True, **options)


def assert_close(actual, expected, **options):
    torch.testing.assert_close(
        actual, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, **options}
    )
