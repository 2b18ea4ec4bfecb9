"""A weight-stationary systolic array in the manner of Gemmini."""

from sessile._error import Error
from sessile._taidl.arguments import whole_number
from sessile._taidl.description import Accelerator
from sessile.isa.accelerators._rescaling import rescaling

ONE_AS_BITS = 0x3F800000
TILE = "`@c.rows`,`@c.columns`"


def gemmini(size: int = 16, scratchpad_kib: int = 256, accumulator_kib: int = 64) -> Accelerator:
    """An int8 array of `size` by `size`, with a scratchpad and 32-bit accumulators.

    Control registers hold the strides of transfers, and the scale and activation of results.
    """
    size = whole_number(size, "size")
    if not 2 <= size <= 128:
        raise Error(f"size must be from 2 to 128, but is {size}")
    scratchpad = whole_number(scratchpad_kib, "scratchpad_kib") << 10
    accumulator = whole_number(accumulator_kib, "accumulator_kib") << 10
    unit = Accelerator("Gemmini")
    unit.add_data_model("scratchpad", [scratchpad // size, size], [], "s8")
    unit.add_data_model("accumulator", [accumulator // (4 * size), size], [], "s32")
    unit.add_data_model("array", [size, size], [], "s8")
    fits = [f"1 <= @c.rows <= {size}", f"1 <= @c.columns <= {size}"]
    _add_configuration(unit)
    _add_transfers(unit, fits)
    _add_products(unit, fits)
    return unit


def _add_configuration(unit: Accelerator) -> None:
    for transfer in ("mvin", "mvin2", "mvin3", "mvout"):
        unit.add_initial_state(f"{transfer}_stride", 0)
        unit.add_instruction(
            f"config_{transfer}",
            [],
            ["stride"],
            cost=1,
            update=[f"@s.{transfer}_stride = @a.stride"],
            constraints=["@a.stride >= 0"],
            engine="store" if transfer == "mvout" else "load",
        )
    unit.add_initial_state("scale", ONE_AS_BITS)
    unit.add_initial_state("relu", 0)
    unit.add_instruction(
        "config_ex",
        ["scale", "relu"],
        [],
        cost=1,
        update=["@s.scale = @c.scale", "@s.relu = @c.relu"],
        constraints=["0 <= @c.scale < 2 ** 32", "0 <= @c.relu <= 1"],
        engine="store",
    )


def _on_chip(buffer: str, start: str, lengths: tuple[str, str] | None = None) -> list[object]:
    return [buffer, [start, 0], list(lengths or ("@c.rows", "@c.columns"))]


def _add_transfers(unit: Accelerator, fits: list[str]) -> None:
    def transfer(name: str, buffer: str, stride: str, element: str, semantics: str = "") -> None:
        row_bytes = "@c.columns * 4" if element == "s32" else "@c.columns"
        # Sixteen cycles of latency, and sixteen bytes a cycle.
        cost = f"16 + @c.rows * (({row_bytes} + 15) / 16)"
        loads = name.startswith("mvin")
        instruction = unit.add_instruction(
            name,
            ["rows", "columns"],
            ["address", "row"],
            cost=cost,
            constraints=fits,
            engine="load" if loads else "store",
        )
        strides = [f"@s.{stride}_stride", 1]
        memory: list[object] = ["d0", ["@a.address"], ["@c.rows", row_bytes], strides]
        local = _on_chip(buffer, "@a.row")
        instruction.set_inputs([memory, local][: 2 if semantics else 1] if loads else [local])
        instruction.set_outputs([local if loads else memory])
        instruction.add_semantics(
            semantics or f"ENTRY copy {{ ROOT %tile = {element}[{TILE}] parameter(0); }}"
        )

    transfer("mvin", "scratchpad", "mvin", "s8")
    transfer("mvin2", "scratchpad", "mvin2", "s8")
    transfer("mvin3", "accumulator", "mvin3", "s32")
    addition = f"""ENTRY add {{
        %tile = s32[{TILE}] parameter(0);
        %sums = s32[{TILE}] parameter(1);
        ROOT %Out0 = s32[{TILE}] add(%sums, %tile);
    }}"""
    transfer("mvin3_accumulate", "accumulator", "mvin3", "s32", addition)
    rescaled = rescaling(TILE, "@s.scale", "@s.relu")
    transfer("mvout", "scratchpad", "mvout", "s8")
    transfer("mvout_sums", "accumulator", "mvout", "s32")
    transfer("mvout_scaled", "accumulator", "mvout", "s8", rescaled)

    keep = unit.add_instruction(
        "move_scaled",
        ["rows", "columns"],
        ["source", "target"],
        cost="@c.rows",
        constraints=fits,
        engine="store",
    )
    keep.set_inputs([_on_chip("accumulator", "@a.source")])
    keep.set_outputs([_on_chip("scratchpad", "@a.target")])
    keep.add_semantics(rescaled)


def _add_products(unit: Accelerator, fits: list[str]) -> None:
    preload = unit.add_instruction(
        "preload",
        ["rows", "columns"],
        ["weights"],
        cost="@c.rows",
        constraints=fits,
        engine="matrix",
    )
    preload.set_inputs([_on_chip("scratchpad", "@a.weights")])
    preload.set_outputs([_on_chip("array", "0")])
    preload.add_semantics(f"ENTRY preload {{ ROOT %tile = s8[{TILE}] parameter(0); }}")

    transposed = unit.add_instruction(
        "preload_transposed",
        ["rows", "columns"],
        ["weights"],
        cost="@c.rows + @c.columns",
        engine="matrix",
        constraints=fits,
    )
    transposed.set_inputs([_on_chip("scratchpad", "@a.weights", ("@c.columns", "@c.rows"))])
    transposed.set_outputs([_on_chip("array", "0")])
    transposed.add_semantics(f"""ENTRY preload_transposed {{
        %tile = s8[`@c.columns`,`@c.rows`] parameter(0);
        ROOT %Out0 = s8[{TILE}] transpose(%tile), dimensions={{1,0}};
    }}""")

    product = f"""
        %left = s8[`@c.rows`,`@c.depth`] parameter(0);
        %right = s8[`@c.depth`,`@c.columns`] parameter(1);
        %product = s32[{TILE}] dot(%left, %right),
            lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}};"""
    addition = f"""
        %sums = s32[{TILE}] parameter(2);
        ROOT %Out0 = s32[{TILE}] add(%sums, %product);"""
    for name, rest in (("compute", ""), ("compute_accumulate", addition)):
        compute = unit.add_instruction(
            name,
            ["rows", "columns", "depth"],
            ["left", "sums"],
            cost="@c.rows",
            constraints=fits,
            engine="matrix",
        )
        sums = _on_chip("accumulator", "@a.sums")
        factors = [
            _on_chip("scratchpad", "@a.left", ("@c.rows", "@c.depth")),
            _on_chip("array", "0", ("@c.depth", "@c.columns")),
        ]
        compute.set_inputs([*factors, sums] if rest else factors)
        compute.set_outputs([sums])
        compute.add_semantics(f"ENTRY {name} {{{product}{rest}\n}}")
