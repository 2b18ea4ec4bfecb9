"""Intel's Advanced Matrix Extensions."""

from sessile._taidl.description import Accelerator

PRODUCTS = {
    "tdpbssd": ("s8", "s8", "s32", 4),
    "tdpbsud": ("s8", "u8", "s32", 4),
    "tdpbusd": ("u8", "s8", "s32", 4),
    "tdpbuud": ("u8", "u8", "s32", 4),
    "tdpbf16ps": ("bf16", "bf16", "f32", 2),
}


def amx() -> Accelerator:
    """AMX-INT8 and AMX-BF16, with all eight tiles configured as 16 rows of 64 bytes."""
    unit = Accelerator("AMX")
    unit.add_data_model("tmm", [8], [16, 64], "u8")
    memory = ["d0", ["@a.address"], [16, 64], ["@a.stride", 1]]
    tile = ["tmm", ["@a.tile"], [1]]
    for name, source, target, cost, engine in (
        ("tileloadd", memory, tile, 8, "load"),
        ("tilestored", tile, memory, 16, "store"),
    ):
        move = unit.add_instruction(
            name, [], ["tile", "address", "stride"], cost=cost, engine=engine
        )
        move.set_inputs([source])
        move.set_outputs([target])
        move.add_semantics("ENTRY copy { ROOT %tile = u8[16,64] parameter(0); }")

    zero = unit.add_instruction("tilezero", [], ["tile"], cost=1, engine="matrix")
    zero.set_outputs([tile])
    zero.add_semantics("ENTRY tilezero { ROOT %Out0 = u8[16,64] constant(0); }")

    for name, (left, right, sums, group) in PRODUCTS.items():
        product = unit.add_instruction(
            name,
            [],
            ["tile", "left", "right"],
            cost=16,
            engine="matrix",
            constraints=["@a.tile != @a.left", "@a.tile != @a.right", "@a.left != @a.right"],
        )
        product.set_inputs([tile, ["tmm", ["@a.left"], [1]], ["tmm", ["@a.right"], [1]]])
        product.set_outputs([tile])
        # Each 32 bits of the right tile hold adjacent rows of one column.
        product.add_semantics(f"""ENTRY {name} {{
            %sums = {sums}[16,16] parameter(0);
            %left = {left}[16,16,{group}] parameter(1);
            %right = {right}[16,16,{group}] parameter(2);
            %product = {sums}[16,16] dot(%left, %right),
                lhs_contracting_dims={{1,2}}, rhs_contracting_dims={{0,2}};
            ROOT %Out0 = {sums}[16,16] add(%sums, %product);
        }}""")
    return unit
