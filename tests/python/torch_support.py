"""What the tests of torch.compile share."""

import torch


def compiled(function, **options):
    return torch.compile(function, backend="sessile", fullgraph=True, **options)


def assert_close(actual, expected, **options):
    torch.testing.assert_close(
        actual, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, **options}
    )


def attention_operands(queries, keys, groups=2):
    shapes = [(2, queries, 4, 8), (2, keys, groups, 8), (2, keys, groups, 8)]
    return [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]


def outcomes(function, operands, **options):
    """Of the compiled function and of the eager one."""
    answers = []
    for run in compiled(function, **options), function:
        torch.manual_seed(1)
        result = run(*operands)
        answers.append((result, torch.autograd.grad(result.sin().sum(), operands)))
    return answers
