"""An explanation of a model on an accelerator: cycles from the simulator, in place of times."""

import json

from sessile import _native
from sessile._explain.measurement import Explanation
from sessile._explain.tables import (
    Cell,
    Entry,
    Figure,
    Member,
    Numbered,
    Row,
    Table,
    counted,
    figure,
    grouped,
    operators,
    scaled,
    size,
    some,
    total,
)
from sessile._model import Model
from sessile._signature import Array

SATURATED = 0.8
"""An engine that is busy for this share of a layer is what limits it."""


def simulate(name: str, model: Model, inputs: dict[str, Array]) -> Explanation:
    """What `sessile explain --json` prints."""
    model.run(inputs)
    explanation = {
        "model": name,
        "inputs": {port: list(array.shape) for port, array in inputs.items()},
        **model.report(),
        **json.loads(_native.timeline(model._compiled)),
    }
    for layer in explanation["layers"]:
        busiest = max(layer["engines"], key=layer["engines"].get)
        is_saturated = layer["engines"][busiest] >= SATURATED * layer["cycles"]
        layer["limit"] = busiest if is_saturated else None
    return explanation


def _cycles(count: float) -> str:
    return f"{count:,.0f}"


def _share(part: float, whole: float) -> Cell:
    return figure(min(part / whole, 1) if whole else None, "{:.1%}".format)


def _engine_table(explanation: Explanation) -> Table:
    counts = explanation["accelerator"]

    def row(name: str, busy: int) -> Row:
        limited = [each for each in explanation["layers"] if each["limit"] == name]
        share = _share(sum(each["cycles"] for each in limited), counts["cycles"]).text
        cells = [Cell(name), figure(busy, _cycles), _share(busy, counts["cycles"])]
        return Row([*cells, Cell(f"{counted(len(limited), 'layer')}, {share} of the cycles")], [])

    ranked = sorted(counts["engines"].items(), key=lambda each: -each[1])
    return Table(
        "Engines",
        "Engines work at the same time, so their shares may add up to more than the run.",
        ["Engine", "Busy cycles", "Share", "Limits"],
        [row(*each) for each in ranked],
    )


def _layer_table(explanation: Explanation) -> Table:
    def member(number: int, layer: Entry) -> Member:
        uses = [f"{name} {_cycles(busy)}" for name, busy in layer["engines"].items() if busy]
        uses += [f"{name} {size(used)}" for name, used in layer["buffer_bytes"].items() if used]
        title = f"Layer {number}, from cycle {_cycles(layer['start'])}: {', '.join(uses)}"
        return Member(title, layer["origins"], f"launch-{number}")

    def row(group: list[Numbered]) -> Row:
        first, cycles = group[0][1], total(group, "cycles")
        cells = [
            Cell(str(len(group)), len(group)),
            figure(cycles, _cycles),
            _share(cycles, explanation["accelerator"]["cycles"]),
            figure(total(group, "flops") / cycles if cycles else None, "{:,.0f}".format),
            Cell(first["limit"] or "waiting"),
            _share(len(group) * max(first["engines"].values()), cycles),
            Cell(operators(first["origins"])),
        ]
        return Row(cells, [member(*layer) for layer in group])

    def likeness(layer: Entry) -> tuple[object, ...]:
        return operators(layer["origins"]), layer["limit"], *layer["engines"].values()

    return Table(
        "Layers",
        f"An engine limits a layer if it is busy for {SATURATED:.0%} of it. Otherwise engines wait "
        "for each other: the layer is short, or the buffers have no room for a second tile.",
        ["Count", "Cycles", "Share", "FLOP a cycle", "Limit", "Busiest", "Source nodes"],
        [row(group) for group in grouped(explanation["layers"], likeness, "cycles")],
    )


def _buffer_table(explanation: Explanation) -> Table:
    counts, layers = explanation["accelerator"], explanation["layers"]

    def row(name: str, room: int) -> Row:
        fullest = max(layers, key=lambda each: each["buffer_bytes"][name], default=None)
        peak = fullest["buffer_bytes"][name] if fullest else 0
        held = sum(each["buffer_bytes"][name] * each["cycles"] for each in layers)
        cells = [
            Cell(name),
            figure(room, size),
            _share(peak, room),
            _share(held, room * counts["cycles"]),
            figure(counts["bytes_read"][name], size),
            figure(counts["bytes_written"][name], size),
            Cell(operators(fullest["origins"]) if fullest and peak else ""),
        ]
        return Row(cells, [])

    return Table(
        "Buffers",
        "A layer's use of a buffer reaches to the last row that it takes.",
        ["Buffer", "Size", "Most used", "Mean", "Read", "Written", "Fullest layer"],
        [row(*each) for each in explanation["buffer_bytes"].items()],
    )


def _host_table(explanation: Explanation) -> Table:
    groups: dict[tuple[str, str], list[Member]] = {}
    for each in explanation["host_ops"]:
        lines = [f"part of {each['part_of']}"] if "part_of" in each else []
        key = operators([each["op"]]), each["reason"]
        groups.setdefault(key, []).append(Member(each["op"], lines))
    rows = [
        Row([Cell(name), Cell(str(len(members)), len(members)), Cell(reason)], members)
        for (name, reason), members in groups.items()
    ]
    return Table(
        "On the host",
        "The CPU computes these between programs. They take no cycles of the accelerator's.",
        ["Operator", "Count", "Reason"],
        sorted(rows, key=lambda row: -len(row.members)),
    )


def tables(explanation: Explanation) -> list[Table]:
    return [make(explanation) for make in (_engine_table, _layer_table, _buffer_table, _host_table)]


def summary(explanation: Explanation) -> list[Figure]:
    counts, layers = explanation["accelerator"], explanation["layers"]
    programs = sum("cycles" in kernel for kernel in explanation["kernels"])
    flops = scaled(sum(each["flops"] for each in layers), ["FLOP", "kFLOP", "MFLOP", "GFLOP"])
    return [
        Figure("Cycles", _cycles(counts["cycles"]), f"of {_cycles(counts['cost'])} in turn"),
        Figure("Offloaded", counted(len(layers), "layer"), f"in {counted(programs, 'program')}"),
        Figure("Products", flops, f"in {_cycles(counts['instructions'])} instructions"),
        Figure(
            "Main memory",
            f"{size(counts['bytes_read']['d0'])} read",
            f"and {size(counts['bytes_written']['d0'])} written",
        ),
        Figure(
            "Host",
            counted(len(explanation["host_ops"]), "operation"),
            f"and {counted(len(explanation['copies']), 'copy', 'copies')}",
        ),
    ]


def setting(explanation: Explanation) -> list[str]:
    inputs = [f"{name}{shape}" for name, shape in explanation["inputs"].items()]
    return [f"Target {explanation['target']}, simulated.", f"Inputs: {some(inputs) or 'none'}."]
