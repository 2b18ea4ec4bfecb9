"""AVX-512's Vector Neural Network Instructions, with the moves that they need."""

from sessile._taidl.description import Accelerator

PRODUCTS = {"vpdpbusd": ("u8", "s8", 4), "vpdpwssd": ("s16", "s16", 2)}


def _register(name: str) -> list[object]:
    return ["zmm", [f"@a.{name}"], [1]]


def vnni() -> Accelerator:
    """The four dot products on 32 registers of 64 bytes, without masks."""
    unit = Accelerator("VNNI")
    unit.add_data_model("zmm", [32], [64], "u8")
    memory = ["d0", ["@a.address"], [64]]
    for name, source, target in (
        ("load", memory, _register("zmm")),
        ("store", _register("zmm"), memory),
    ):
        move = unit.add_instruction(
            f"vmovdqu32_{name}", [], ["zmm", "address"], cost=1, engine=name
        )
        move.set_inputs([source])
        move.set_outputs([target])
        move.add_semantics("ENTRY copy { ROOT %bytes = u8[64] parameter(0); }")

    broadcast = unit.add_instruction("vpbroadcastd", [], ["zmm", "address"], cost=1, engine="load")
    broadcast.set_inputs([["d0", ["@a.address"], [4]]])
    broadcast.set_outputs([_register("zmm")])
    broadcast.add_semantics("""ENTRY vpbroadcastd {
        %word = u32[] parameter(0);
        ROOT %Out0 = u32[16] broadcast(%word), dimensions={};
    }""")

    zero = unit.add_instruction("vpxord_self", [], ["zmm"], cost=0, engine="vector")
    zero.set_outputs([_register("zmm")])
    zero.add_semantics("ENTRY zero { ROOT %Out0 = u32[16] constant(0); }")

    for name, operation in (("vpaddd", "add"), ("vpmaxsd", "maximum")):
        binary = unit.add_instruction(name, [], ["zmm", "left", "right"], cost=1, engine="vector")
        binary.set_inputs([_register("left"), _register("right")])
        binary.set_outputs([_register("zmm")])
        binary.add_semantics(f"""ENTRY {name} {{
            %left = s32[16] parameter(0);
            %right = s32[16] parameter(1);
            ROOT %Out0 = s32[16] {operation}(%left, %right);
        }}""")

    for name, (left, right, group) in PRODUCTS.items():
        operands = f"""
            %sums = s32[16] parameter(0);
            %left = {left}[16,{group}] parameter(1);
            %right = {right}[16,{group}] parameter(2);"""
        dot = """dot(%left, %right), lhs_batch_dims={0}, rhs_batch_dims={0},
                lhs_contracting_dims={1}, rhs_contracting_dims={1};"""
        wrapping = f"""
            %product = s32[16] {dot}
            ROOT %Out0 = s32[16] add(%sums, %product);"""
        saturating = f"""
            %product = s64[16] {dot}
            %wide = s64[16] convert(%sums);
            %exact = s64[16] add(%wide, %product);
            %lowest = s64[] constant(-2147483648);
            %highest = s64[] constant(2147483647);
            %held = s64[16] clamp(%lowest, %exact, %highest);
            ROOT %Out0 = s32[16] convert(%held);"""
        for suffix, rest in (("", wrapping), ("s", saturating)):
            product = unit.add_instruction(
                name + suffix, [], ["zmm", "left", "right"], cost=1, engine="vector"
            )
            product.set_inputs([_register("zmm"), _register("left"), _register("right")])
            product.set_outputs([_register("zmm")])
            product.add_semantics(f"ENTRY {name}{suffix} {{{operands}{rest}\n}}")
    return unit
