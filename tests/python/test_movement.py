"""Data-movement operators are maps: they give the right elements, and no kernel copies them."""

import numpy as np
import pytest

import sessile
from support import assert_same, parse_model, run_onnxruntime


def random_inputs(model, size):
    """Open dimensions get `size`. Indices are 2, 1, 0, 2, ... along the last long axis."""
    random = np.random.default_rng(size)
    inputs = {}
    for port in model.graph.input:
        shape = [each.dim_value or size for each in port.type.tensor_type.shape.dim]
        if port.type.tensor_type.elem_type == 1:
            inputs[port.name] = random.normal(size=shape).astype(np.float32)
        else:
            inputs[port.name] = np.resize(np.array([2, 1, 0]), shape)
    return inputs


def check(model, sizes=(3,), **options):
    """Compares with ONNX Runtime, and returns the report."""
    compiled = sessile.compile(model, **options)
    for size in sizes:
        inputs = random_inputs(model, size)
        expected = run_onnxruntime(model, inputs)
        assert_same(compiled.run(inputs), expected, atol=1e-4)
    return compiled.report()


# Each turns a [batch, 8, 6, 16] into b.
OPERATORS = {
    "Transpose": "b = Transpose <perm = [0, 2, 3, 1]> (a)",
    "Reshape": "b = Reshape (a, [0, 4, -1, 32])",
    "Flatten": "b = Flatten <axis = 2> (a)",
    "Unsqueeze": "b = Unsqueeze (a, [1, 3])",
    "Squeeze": "c = Slice (a, [2], [3], [2]); b = Squeeze (c, [2])",
    "Slice": "b = Slice (a, [1, 5], [7, 0], [1, 2], [2, -1])",
    "Split": "c, b = Split <axis = 1> (a, [3, 5])",
    "Concat": "c = Relu (a); b = Concat <axis = 1> (a, c, x)",
    "Concat of batches": "c = Relu (a); b = Concat <axis = 0> (c, a)",
    "Expand": "c = Unsqueeze (a, [2]); b = Expand (c, [1, 1, 3, 1, 1])",
    "Tile": "b = Tile (a, [2, 1, 3, 1])",
    **{
        f"Pad {mode}": f'b = Pad <mode = "{mode}"> (a, [0, 0, 2, 1, 0, 1, 1, 3])'
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    "Gather": "b = Gather <axis = 2> (a, list)",
    "Gather of constants": "b = Gather <axis = 1> (a, [5, 0, -1, 2])",
    "GatherElements": "b = GatherElements <axis = 3> (a, elements)",
    "GatherND": "c = Transpose <perm = [1, 0, 2, 3]> (a); b = GatherND (c, points)",
    "DepthToSpace DCR": "b = DepthToSpace <blocksize = 2> (a)",
    "DepthToSpace CRD": 'b = DepthToSpace <blocksize = 2, mode = "CRD"> (a)',
    "SpaceToDepth": "b = SpaceToDepth <blocksize = 2> (a)",
    "Resize": "s = Constant <value_floats = [1.0, 1.0, 2.0, 2.0]> (); b = Resize (a, , s)",
    "Resize unevenly": """s = Constant <value_floats = [1.0, 1.0, 1.5, 0.75]> ()
        b = Resize (a, , s)""",
    "channel shuffle": """c = Reshape (a, [0, 2, 4, 6, 16])
        d = Transpose <perm = [0, 2, 1, 3, 4]> (c); b = Reshape (d, [0, 8, 6, 16])""",
    "roll": """c, d = Split <axis = 2> (a, [2, 4]); e = Concat <axis = 2> (d, c)
        f, g = Split <axis = 3> (e, [3, 13]); b = Concat <axis = 3> (g, f)""",
    "seven in a row": """c = Pad (a, [0, 0, 1, 0, 0, 0, 1, 0])
        d = SpaceToDepth <blocksize = 2> (c)
        e = Slice (d, [4], [28], [1]); f = Transpose <perm = [0, 2, 1, 3]> (e)
        g = Gather <axis = 1> (f, list)
        h = Reshape (g, [0, 6, 12, 8]); b = Flatten <axis = 2> (h)""",
}
SCATTERS = {
    "ScatterElements": """c = Slice (x, [0], [3], [3]); d = Neg (c)
        b = ScatterElements <axis = 3> (a, elements, d)""",
    "ScatterND": """c = Transpose <perm = [1, 0, 2, 3]> (a); d = Transpose <perm = [1, 0, 2, 3]> (x)
        e = Slice (d, [0], [3]); f = Neg (e); b = ScatterND (c, points, f)""",
}


def between_products(movement, batch, consumer="y = Softmax (b)"):
    inputs = f"""float[{batch}, 8, 6, 16] x, int64[3] list, int64[3, 1] points,
        int64[{batch}, 8, 6, 3] elements"""
    return parse_model(inputs, "y", f"a = MatMul (x, w); {movement}; {consumer}", w=(16, 16))


@pytest.mark.parametrize("batch", [3, "batch"])
@pytest.mark.parametrize("name", OPERATORS | SCATTERS)
def test_an_operator_between_compute_is_no_copy(name, batch):
    report = check(between_products((OPERATORS | SCATTERS)[name], batch), sizes=(1, 5))
    assert report["copies"] == []
    assert report["virtual_tensors"] != []


@pytest.mark.parametrize("name", OPERATORS | SCATTERS)
def test_an_operator_is_a_copy_with_the_switch_off(name):
    report = check(between_products((OPERATORS | SCATTERS)[name], 3), virtual_tensors=False)
    assert "virtual tensors are switched off" in {copy["reason"] for copy in report["copies"]}


@pytest.mark.parametrize("batch", [3, "batch"])
@pytest.mark.parametrize(
    "name",
    [
        "Transpose",
        "Reshape",
        "Flatten",
        "DepthToSpace DCR",
        "DepthToSpace CRD",
        "SpaceToDepth",
        "channel shuffle",
    ],
)
def test_a_product_writes_the_output_through_the_inverse(name, batch):
    report = check(between_products(OPERATORS[name], batch, "y = Identity (b)"), sizes=(1, 5))
    assert (len(report["kernels"]), report["copies"], report["workspace_bytes"]) == (1, [], 0)


@pytest.mark.parametrize("rows", [40, "rows"])
@pytest.mark.parametrize("axis", [0, 1])
def test_producers_write_into_a_concatenation(axis, rows):
    body = f"""a = MatMul (x, v); b = MatMul (a, w); c = Softmax (b)
        y = Concat <axis = {axis}> (a, b, c)"""
    report = check(parse_model(f"float[{rows}, 32] x", "y", body, v=(32, 48), w=(48, 48)), (1, 40))
    assert report["copies"] == []
    assert report["workspace_bytes"] < 40 * 48 * 4


def test_a_dense_block_reads_its_concatenations_in_place():
    body = """a = Conv (x, u); b = Conv <pads = [1, 1, 1, 1]> (a, v); c = Concat <axis = 1> (a, b)
        d = Conv <pads = [1, 1, 1, 1]> (c, w); e = Concat <axis = 1> (c, d); y = Conv (e, z)"""
    weights = {"u": (32, 8, 1, 1), "v": (16, 32, 3, 3), "w": (16, 48, 3, 3), "z": (64, 64, 1, 1)}
    assert check(parse_model("float[batch, 8, 9, 10] x", "y", body, **weights))["copies"] == []


def test_a_part_of_a_concatenation_is_read_before_the_rest_is_written():
    body = """a = Conv (x, u); b = Conv <pads = [1, 1, 1, 1]> (a, v); c = Concat <axis = 1> (a, b)
        y = Conv <pads = [2, 2, 2, 2], group = 32> (c, w)"""
    weights = {"u": (16, 8, 1, 1), "v": (16, 16, 3, 3), "w": (32, 1, 5, 5)}
    report = check(parse_model("float[2, 8, 9, 10] x", "y", body, **weights))
    assert report["copies"] == []


def decode_layer(batch, tokens):
    """Four heads of queries for each of two heads of keys, as PyTorch exports `index_copy`."""
    body = """all = MatMul (x, w); heads = Reshape (all, [0, 0, 12, 32])
        turned = Transpose <perm = [0, 2, 1, 3]> (heads)
        q, keys_new, values_new = Split <axis = 1> (turned, [8, 2, 2])
        place = Unsqueeze (position, [1])"""
    for name in ("keys", "values"):
        body += f"""; {name}_1 = Transpose <perm = [2, 0, 1, 3]> ({name})
            {name}_2 = Transpose <perm = [2, 0, 1, 3]> ({name}_new)
            {name}_3 = ScatterND ({name}_1, place, {name}_2)
            next_{name} = Transpose <perm = [1, 2, 0, 3]> ({name}_3)
            {name}_4 = Unsqueeze (next_{name}, [2]); {name}_5 = Expand ({name}_4, [1, 1, 4, 1, 1])
            {name}_6 = Reshape ({name}_5, [0, 8, 96, 32])"""
    body += """; k = Transpose <perm = [0, 1, 3, 2]> (keys_6); scores = MatMul (q, k)
        shares = Softmax (scores); mixed = MatMul (shares, values_6)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed); flat = Reshape (back, [0, 0, 256])
        y = MatMul (flat, v)"""
    cache = f"float[{batch}, 2, 96, 32]"
    inputs = (
        f"float[{batch}, {tokens}, 64] x, {cache} keys, {cache} values, int64[{tokens}] position"
    )
    return parse_model(inputs, "y next_keys next_values", body, w=(64, 384), v=(256, 64))


@pytest.mark.parametrize("batch", [1, 3, "batch"])
def test_the_projection_writes_into_a_donated_cache(batch):
    report = check(decode_layer(batch, 1), sizes=(1, 3), donate=["keys", "values"])
    assert [donation["output"] for donation in report["donations"]] == ["next_keys", "next_values"]
    assert report["copies"] == []


@pytest.mark.parametrize("tokens", [3, "tokens"])
def test_several_entries_are_stored_in_order_since_positions_might_repeat(tokens):
    report = check(decode_layer(1, tokens), sizes=(1, 3), donate=["keys", "values"])
    assert len(report["donations"]) == 2
    # Many queries are worth packing the keys for, which is the product's own choice.
    copies = [copy for copy in report["copies"] if "pack" not in copy["reason"]]
    read_and_written = 2 * np.zeros((2, 3, 32), np.float32).nbytes
    assert [copy["bytes"] for copy in copies] == [read_and_written] * 2


def test_a_cache_that_is_not_donated_is_copied_once():
    report = check(decode_layer(1, 1))
    assert [copy["tensor"] for copy in report["copies"]] == ["next_keys", "next_values"]
    assert all("unless it is donated" in copy["reason"] for copy in report["copies"])


def test_a_branch_whose_result_is_only_measured():
    body = """total = ReduceSum <keepdims = 0> (x); zero = Constant <value_float = 0.0> ()
        is_positive = Greater (total, zero)
        chosen = If <then_branch = a () => (float[] twice) { twice = Concat <axis = 0> (x, x) }, \
            else_branch = b () => (float[] once) { once = Neg (x) }> (is_positive)
        size = Shape (chosen); y = Cast <to = 1> (size)"""
    model = sessile.compile(parse_model("float[3] x", "y", body))
    assert [model.run([np.full(3, sign, np.float32)])[0] for sign in (1, -1)] == [6, 3]
