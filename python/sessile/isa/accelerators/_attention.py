"""A bfloat16 unit with the steps of attention as instructions."""

from sessile._taidl.description import Accelerator

WIDTH = 512
TILE = "bf16[`@c.rows`,`@c.columns`]"
COLUMN = "bf16[`@c.rows`]"


def _tile(start: str, rows: str = "@c.rows", columns: str = "@c.columns") -> list[object]:
    return ["rows", [f"@a.{start}", 0], [rows, columns]]


def attention_unit() -> Accelerator:
    """Products, and the parts of a softmax, on a scratchpad of 2048 rows of 512 elements."""
    unit = Accelerator("Attention")
    unit.add_data_model("rows", [2048, WIDTH], [], "bf16")
    sizes = ["rows", "columns"]
    fits = [f"@c.rows <= {WIDTH}"]

    def memory(rows: str = "@c.rows", columns: str = "@c.columns") -> list[object]:
        return ["d0", ["@a.address"], [rows, f"2 * {columns}"], ["@a.stride", 1]]

    copy = f"ROOT %tile = {TILE} parameter(0);"
    transpose = f"""
        %tile = bf16[`@c.columns`,`@c.rows`] parameter(0);
        ROOT %Out0 = {TILE} transpose(%tile), dimensions={{1,0}};"""
    for name, source, target, semantics in (
        ("load", memory(), _tile("row"), copy),
        ("load_transposed", memory("@c.columns", "@c.rows"), _tile("row"), transpose),
        ("store", _tile("row"), memory(), copy),
    ):
        cost = "64 + @c.rows * @c.columns / 16"
        move = unit.add_instruction(
            name,
            sizes,
            ["address", "stride", "row"],
            cost,
            constraints=fits,
            engine=name.partition("_")[0],
        )
        move.set_inputs([source])
        move.set_outputs([target])
        move.add_semantics(f"ENTRY {name} {{ {semantics} }}")

    multiply = unit.add_instruction(
        "matmul",
        [*sizes, "depth"],
        ["left", "right", "result"],
        cost="64 + @c.rows * ((@c.columns + 63) / 64) * ((@c.depth + 63) / 64)",
        engine="matrix",
        constraints=fits,
    )
    multiply.set_inputs([_tile("left", columns="@c.depth"), _tile("right", rows="@c.depth")])
    multiply.set_outputs([_tile("result")])
    multiply.set_apart([True, True])
    multiply.add_semantics(f"""ENTRY matmul {{
        %left = bf16[`@c.rows`,`@c.depth`] parameter(0);
        %right = bf16[`@c.depth`,`@c.columns`] parameter(1);
        ROOT %Out0 = {TILE} dot(%left, %right),
            lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}};
    }}""")

    def vector(name: str, other: str, result: str, semantics: str) -> None:
        """`other` and `result` are the widths of the second operand, if any, and of the result."""
        instruction = unit.add_instruction(
            name,
            [*sizes, "bits"] if "@c.bits" in semantics else sizes,
            ["left", "right", "result"] if other else ["left", "result"],
            engine="vector",
            cost="8 + @c.rows * ((@c.columns + 63) / 64)",
            constraints=fits,
        )
        operands = [_tile("left"), _tile("right", columns=other)] if other else [_tile("left")]
        instruction.set_inputs(operands)
        instruction.set_outputs([_tile("result", columns=result)])
        instruction.set_no_partial_overlap([True] * len(operands))
        instruction.add_semantics(f"ENTRY {name} {{\n%left = {TILE} parameter(0);{semantics}\n}}")

    whole = "@c.columns"
    vector("exponential", "", whole, f"\nROOT %Out0 = {TILE} exponential(%left);")
    for name, reduction in (("row_maximum", "reduce_max"), ("row_sum", "reduce_add")):
        vector(name, "", "1", f"\nROOT %Out0 = {COLUMN} {reduction}(%left), dimensions={{1}};")
    right_operands = {
        "": (whole, f"%right = {TILE} parameter(1);"),
        "_rows": (
            "1",
            f"""%column = {COLUMN} parameter(1);
            %right = {TILE} broadcast(%column), dimensions={{0}};""",
        ),
        "_scalar": (
            "",
            f"""%bits = u16[] constant(`@c.bits`);
            %scalar = bf16[] bitcast_convert(%bits);
            %right = {TILE} broadcast(%scalar), dimensions={{}};""",
        ),
    }
    for operation in ("add", "subtract", "multiply", "divide"):
        for suffix, (other, right) in right_operands.items():
            semantics = f"\n{right}\nROOT %Out0 = {TILE} {operation}(%left, %right);"
            vector(operation + suffix, other, whole, semantics)
    return unit
