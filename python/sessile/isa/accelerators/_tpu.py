"""A unit in the manner of Google's first Tensor Processing Unit."""

from sessile._taidl.description import Accelerator
from sessile.isa.accelerators._rescaling import rescaling

TILE = "`@c.rows`,256"


def tpu() -> Accelerator:
    """A 256 by 256 int8 matrix unit, with a 24 MiB buffer, 4096 accumulators and 4 weight tiles.

    Unlike the original, it can also write its 32-bit sums to memory.
    """
    unit = Accelerator("TPU")
    unit.add_data_model("unified", [96 << 10], [256], "s8")
    unit.add_data_model("accumulators", [4096], [256], "s32")
    unit.add_data_model("weights", [4 * 256], [256], "s8")
    unified = ["unified", ["@a.row"], ["@c.rows"]]
    sums = ["accumulators", ["@a.sums"], ["@c.rows"]]
    weights = ["weights", ["256 * @a.slot"], [256]]

    for name, local, element, width in (
        ("read_host_memory", unified, "s8", 256),
        ("write_host_memory", unified, "s8", 256),
        ("write_sums", sums, "s32", 1024),
    ):
        memory = ["d0", ["@a.address"], ["@c.rows", width], ["@a.stride", 1]]
        reads = name.startswith("read")
        move = unit.add_instruction(
            name,
            ["rows"],
            ["address", "stride", "sums" if local is sums else "row"],
            cost=f"100 + @c.rows * {width} / 20",
            engine="load" if reads else "store",
        )
        move.set_inputs([memory if reads else local])
        move.set_outputs([local if reads else memory])
        move.add_semantics(f"ENTRY copy {{ ROOT %tile = {element}[{TILE}] parameter(0); }}")

    fetch = unit.add_instruction(
        "read_weights", [], ["address", "stride", "slot"], cost=1400, engine="weights"
    )
    fetch.set_inputs([["d0", ["@a.address"], [256, 256], ["@a.stride", 1]]])
    fetch.set_outputs([weights])
    fetch.add_semantics("ENTRY copy { ROOT %tile = s8[256,256] parameter(0); }")

    product = f"""
        %left = s8[{TILE}] parameter(0);
        %right = s8[256,256] parameter(1);
        %product = s32[{TILE}] dot(%left, %right),
            lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}};"""
    addition = f"""
        %sums = s32[{TILE}] parameter(2);
        ROOT %Out0 = s32[{TILE}] add(%sums, %product);"""
    for name, rest in (("matrix_multiply", ""), ("matrix_multiply_accumulate", addition)):
        multiply = unit.add_instruction(
            name, ["rows"], ["row", "slot", "sums"], cost="256 + @c.rows", engine="matrix"
        )
        multiply.set_inputs([unified, weights, sums] if rest else [unified, weights])
        multiply.set_outputs([sums])
        multiply.add_semantics(f"ENTRY {name} {{{product}{rest}\n}}")

    activate = unit.add_instruction(
        "activate",
        ["rows", "scale", "relu"],
        ["sums", "row"],
        cost="10 + @c.rows",
        engine="activation",
        constraints=["0 <= @c.scale < 2 ** 32", "0 <= @c.relu <= 1"],
    )
    activate.set_inputs([sums])
    activate.set_outputs([unified])
    activate.add_semantics(rescaling(TILE, "@c.scale", "@c.relu"))
    return unit
