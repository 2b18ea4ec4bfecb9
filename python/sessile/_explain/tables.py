"""An explanation as a summary and three tables, for the terminal and the page to lay out."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from sessile._explain.measurement import Explanation

Entry = dict[str, Any]
Numbered = tuple[int, Entry]


class Cell(NamedTuple):
    text: str
    number: float | None = None
    """What a column of figures is sorted by."""


class Member(NamedTuple):
    title: str
    lines: list[str]
    anchor: str = ""


class Row(NamedTuple):
    """Entries that a model repeats, as its layers do."""

    cells: list[Cell]
    members: list[Member]


class Table(NamedTuple):
    title: str
    note: str
    columns: list[str]
    rows: list[Row]
    """The most costly first. Each one's last cell is prose, and may be long."""


class Figure(NamedTuple):
    label: str
    value: str
    detail: str


def printable(text: str) -> str:
    """A model's names must not move a terminal's cursor, or reorder the text around them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def scaled(value: float, units: list[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:.0f} {units[-1]}"


def duration(seconds: float) -> str:
    return scaled(1e6 * seconds, ["us", "ms", "s"])


def size(count: float) -> str:
    return scaled(count, ["B", "kB", "MB", "GB"])


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def operators(origins: Iterable[str]) -> str:
    """Such as "MatMul, 2 Add"."""
    counts = Counter(origin.partition(' "')[0] for origin in origins)
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())


def grouped(
    entries: list[Entry], likeness: Callable[[Entry], Hashable], cost: str
) -> list[list[Numbered]]:
    groups: dict[Hashable, list[Numbered]] = {}
    for number, entry in enumerate(entries):
        groups.setdefault(likeness(entry), []).append((number, entry))
    return sorted(groups.values(), key=lambda group: -total(group, cost))


def total(group: list[Numbered], key: str) -> float:
    return sum(entry[key] or 0 for _, entry in group)


def figure(number: float | None, spell: Callable[[float], str]) -> Cell:
    return Cell("-", 0) if number is None else Cell(spell(number), number)


def kernel_table(explanation: Explanation) -> Table:
    kernels, peaks = explanation["kernels"], explanation["peaks"]
    whole = sum(kernel["seconds"] for kernel in kernels)

    def member(number: int, kernel: Entry) -> Member:
        title = (
            f"Launch {number}: {duration(kernel['seconds'])}, "
            f"{scaled(kernel['flops'], ['FLOP', 'kFLOP', 'MFLOP', 'GFLOP'])}, "
            f"{size(kernel['bytes'])} touched, {size(kernel['live_workspace_bytes'])} live"
        )
        return Member(title, kernel["origins"], f"launch-{number}")

    def row(group: list[Numbered]) -> Row:
        first, seconds = group[0][1], total(group, "seconds")
        floor = total(group, "floor_seconds") or None
        bound = "-"
        if floor is not None:
            computing = first["flops"] / peaks["flops_per_second"]
            bound = "compute" if computing >= first["floor_seconds"] else "memory"
        cells = [
            Cell(first["name"]),
            Cell(str(len(group)), len(group)),
            figure(seconds, duration),
            figure(seconds / whole if whole else None, "{:.1%}".format),
            figure(floor, duration),
            figure(floor and seconds / floor, "{:.2f}".format),
            Cell(bound),
            Cell("\n".join(filter(None, [operators(first["origins"]), first["reason"]]))),
        ]
        return Row(cells, [member(*launch) for launch in group])

    groups = grouped(
        kernels,
        lambda each: (each["name"], each["flops"], each["bytes"], each["reason"]),
        "seconds",
    )
    return Table(
        "Kernels",
        "A floor is the larger of arithmetic at the peak rate and bytes at the speed of main "
        "memory, so data in a cache can beat it. Times are sums over a row's launches.",
        ["Kernel", "Launches", "Time", "Share", "Floor", "Over floor", "Bound", "Source nodes"],
        [row(group) for group in groups],
    )


def copy_table(explanation: Explanation) -> Table:
    def member(copy: Entry) -> Member:
        kernel = explanation["kernels"][copy["kernel"]]["name"]
        return Member(
            copy["tensor"], [f"{size(copy['bytes'])} in launch {copy['kernel']}, {kernel}"]
        )

    def row(group: list[Numbered]) -> Row:
        first = group[0][1]
        cells = [
            Cell(first["tensor"] if len(group) == 1 else operators([first["tensor"]])),
            Cell(str(len(group)), len(group)),
            figure(total(group, "bytes"), size),
            Cell(first["reason"]),
        ]
        return Row(cells, [member(copy) for _, copy in group])

    groups = grouped(
        explanation["copies"], lambda each: (operators([each["tensor"]]), each["reason"]), "bytes"
    )
    return Table(
        "Copies",
        "Data that a run still moves without computing. Bytes count the read and the write.",
        ["Tensor", "Count", "Bytes", "Reason"],
        [row(group) for group in groups],
    )


def virtual_tensor_table(explanation: Explanation) -> Table:
    def likeness(tensor: Entry) -> tuple[str, str, str]:
        shape = f"{tensor['dtype']}{tensor['shape']}"
        return operators([tensor["origin"]]), shape, tensor["direction"]

    def row(group: list[Numbered]) -> Row:
        operator, shape, direction = likeness(group[0][1])
        cells = [
            Cell(operator),
            Cell(str(len(group)), len(group)),
            figure(total(group, "bytes"), size),
            Cell(shape),
            Cell(direction),
            Cell(group[0][1]["map"]),
        ]
        return Row(cells, [Member(each["origin"], each["map"].split("\n")) for _, each in group])

    return Table(
        "Virtual tensors",
        "These have no storage. Kernels read or write through the map, which gives the place of "
        "element [i0, i1, ...]. A row shows the map of its first tensor.",
        ["Operator", "Count", "Bytes", "Shape", "Through", "Map"],
        [row(group) for group in grouped(explanation["virtual_tensors"], likeness, "bytes")],
    )


def tables(explanation: Explanation) -> list[Table]:
    return [make(explanation) for make in (kernel_table, copy_table, virtual_tensor_table)]


def summary(explanation: Explanation) -> list[Figure]:
    kernels, copies = explanation["kernels"], explanation["copies"]
    virtual, floor = explanation["virtual_tensors"], explanation["floor_seconds"]
    against = "no floor"
    if floor:
        against = f"{explanation['seconds'] / floor:.2f} times the floor of {duration(floor)}"
    return [
        Figure("Run", duration(explanation["seconds"]), against),
        Figure(
            "Kernels",
            counted(len(kernels), "launch", "launches"),
            f"of {counted(len({kernel['name'] for kernel in kernels}), 'distinct kernel')}",
        ),
        Figure(
            "Copied",
            size(sum(copy["bytes"] for copy in copies)),
            f"in {counted(len(copies), 'copy', 'copies')}",
        ),
        Figure(
            "Never stored",
            size(sum(tensor["bytes"] for tensor in virtual)),
            f"in {counted(len(virtual), 'virtual tensor')}",
        ),
        Figure(
            "Workspace",
            size(explanation["workspace_bytes"]),
            f"beside {size(explanation['weight_bytes'])} of weights, "
            f"{size(explanation['input_bytes'])} in and {size(explanation['output_bytes'])} out",
        ),
    ]


def setting(explanation: Explanation) -> list[str]:
    """What the figures were measured on."""
    machine = (
        f"Target {explanation['target']} ({explanation['variant']}), "
        f"{counted(explanation['threads'], 'thread')}."
    )
    if peaks := explanation["peaks"]:
        machine += (
            f" Measured peaks: {peaks['flops_per_second'] / 1e9:.0f} GFLOP/s of float32, "
            f"{peaks['bytes_per_second'] / 1e9:.0f} GB/s of reads."
        )
    inputs = [f"{name}{shape}" for name, shape in explanation["inputs"].items()]
    updates = [f"{each['input']} as {each['output']}" for each in explanation["donations"]]
    lists = (("Inputs", inputs), ("Updated in place", updates))
    return [machine, *(f"{label}: {some(names)}." for label, names in lists if names)]


def some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
