"""An explanation as plain text."""

import bisect
import itertools
import math
import textwrap

from sessile._explain import simulation, tables
from sessile._explain.measurement import Explanation
from sessile._explain.tables import Table, counted, printable, size

MOST_ROWS = 10
WIDEST_CELL = 36
CHART_ROWS, CHART_COLUMNS = 5, 60
SHADES = " .:+#"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _table(table: Table, width: int, is_complete: bool) -> list[str]:
    if not table.rows:
        return [f"{table.title}: none."]
    rows = table.rows if is_complete else table.rows[:MOST_ROWS]
    grid = [table.columns[:-1]]
    grid += [[_cut(printable(cell.text), WIDEST_CELL) for cell in row.cells[:-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    sides = ["<" if cell.number is None else ">" for cell in rows[0].cells[:-1]]
    formats = list(map("{}{}".format, sides, widths))
    heads = ["  " + "  ".join(map(format, line, formats)) for line in grid]
    room = max(width - len(heads[0]) - 2, 40)
    lines = [table.title, f"{heads[0]}  {table.columns[-1]}"]
    for head, row in zip(heads[1:], rows, strict=True):
        prose = [
            part
            for line in row.cells[-1].text.split("\n")
            for part in textwrap.wrap(printable(line), room, max_lines=None if is_complete else 2)
        ]
        for left, right in itertools.zip_longest([head], prose, fillvalue=""):
            lines.append(f"{left:<{len(head)}}  {right}".rstrip())
        for member in row.members if is_complete else ():
            lines.append(f"      {printable(member.title)}")
            lines += [f"        {printable(line)}" for line in member.lines]
    if hidden := len(table.rows) - len(rows):
        lines.append(f"  and {counted(hidden, 'more row')}: see --all, --html or --json")
    return lines


def _memory_chart(explanation: Explanation) -> list[str]:
    kernels = explanation["kernels"]
    live = [kernel["live_workspace_bytes"] for kernel in kernels]
    if not any(live):
        return ["Live workspace: none."]
    ends = list(itertools.accumulate(kernel["seconds"] for kernel in kernels))
    edges = [
        min(bisect.bisect_left(ends, ends[-1] * column / CHART_COLUMNS), len(ends) - 1)
        for column in range(CHART_COLUMNS + 1)
    ]
    heights = [max(live[first : last + 1]) for first, last in itertools.pairwise(edges)]
    peak = max(live)
    lines = [f"Live workspace over a run, highest in launch {live.index(peak)}"]
    for level in range(CHART_ROWS, 0, -1):
        bars = "".join(" #"[height * CHART_ROWS > peak * (level - 0.5)] for height in heights)
        lines.append(f"  {size(peak * level / CHART_ROWS):>8} |{bars}".rstrip())
    return lines


def _timeline(explanation: Explanation) -> list[str]:
    if not (cycles := explanation["accelerator"]["cycles"]):
        return ["Timeline: none."]
    lines = [f"Timeline of {cycles:,} cycles, from idle to busy: '{SHADES}'"]
    names = [_cut(printable(name), WIDEST_CELL) for name in explanation["timeline"]]
    for name, shares in zip(names, explanation["timeline"].values(), strict=True):
        step = len(shares) // CHART_COLUMNS
        means = [sum(shares[at : at + step]) / step for at in range(0, len(shares), step)]
        bar = "".join(SHADES[math.ceil(round(mean, 2) * (len(SHADES) - 1))] for mean in means)
        lines.append(f"  {name:>{max(map(len, names))}} |{bar}|")
    return lines


def describe(explanation: Explanation, width: int, is_complete: bool) -> str:
    is_simulated = "timeline" in explanation
    view = simulation if is_simulated else tables
    parts = [
        [printable(line) for line in (explanation["model"], *view.setting(explanation))],
        [f"{label:<14}{value}, {detail}" for label, value, detail in view.summary(explanation)],
        (_timeline if is_simulated else _memory_chart)(explanation),
        *(_table(table, width, is_complete) for table in view.tables(explanation)),
    ]
    return "\n\n".join("\n".join(part) for part in parts)
