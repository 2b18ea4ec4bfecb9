"""An explanation as one HTML page, which loads nothing else. Every name goes through `_text`."""

import html
from importlib import resources

from sessile._explain import simulation, tables
from sessile._explain.measurement import Explanation
from sessile._explain.tables import Cell, Member, Row, Table, duration, operators, printable, size

POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _lines(lines: list[str]) -> str:
    return "".join(f"<div>{_text(line)}</div>" for line in lines)


def _cell(cell: Cell, column: str) -> str:
    if cell.number is None:
        return f"<td>{_text(cell.text)}</td>"
    bar = f' style="--share:{cell.number:.2%}"' if column == "Share" else ""
    return f'<td data-number="{cell.number}"{bar}>{_text(cell.text)}</td>'


def _member(member: Member) -> str:
    anchor = f' id="{member.anchor}"' if member.anchor else ""
    return f"<li{anchor}><b>{_text(member.title)}</b>{_lines(member.lines)}</li>"


def _row(row: Row, columns: list[str]) -> str:
    cells = "".join(map(_cell, row.cells[:-1], columns))
    prose = _lines(row.cells[-1].text.split("\n"))
    members = "".join(map(_member, row.members))
    return (
        f"<tr>{cells}<td><details><summary>{prose}</summary><ul>{members}</ul></details></td></tr>"
    )


def _anchor(table: Table) -> str:
    return table.title.lower().replace(" ", "-")


def _section(table: Table) -> str:
    start = f'<section id="{_anchor(table)}"><h2>{table.title}</h2>'
    if not table.rows:
        return f"{start}<p>None.</p></section>"
    heading = "".join(
        f'<th class="{"words" if cell.number is None else "figures"}"><button>{name}</button></th>'
        for name, cell in zip(table.columns, table.rows[0].cells, strict=True)
    )
    rows = "\n".join(_row(row, table.columns) for row in table.rows)
    return (
        f'{start}<p>{_text(table.note)}</p><div class="scroller"><table>'
        f"<thead><tr>{heading}</tr></thead><tbody>\n{rows}\n</tbody></table></div>"
        '<footer><output></output> <button class="more" hidden></button></footer></section>'
    )


def _memory_chart(explanation: Explanation) -> str:
    width, height, left, top, bottom = 1140, 190, 64, 10, 166
    kernels = explanation["kernels"]
    whole = sum(kernel["seconds"] for kernel in kernels)
    peak = max((kernel["live_workspace_bytes"] for kernel in kernels), default=0)
    if not (whole and peak):
        return "<p>This model stores no intermediates between kernels.</p>"
    parts = []
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        x, y = left + fraction * (width - left), bottom - fraction * (bottom - top)
        anchor = "end" if fraction == 1 else "middle"
        parts += [
            f'<path d="M{left} {y}H{width}"/>',
            f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{size(fraction * peak)}</text>',
            f'<text x="{x}" y="{height - 6}" text-anchor="{anchor}">'
            f"{duration(fraction * whole)}</text>",
        ]
    x = left
    for number, kernel in enumerate(kernels):
        live = kernel["live_workspace_bytes"]
        span = (width - left) * kernel["seconds"] / whole
        tall = max((bottom - top) * live / peak, 1)
        title = (
            f"Launch {number}, {kernel['name']}: {duration(kernel['seconds'])}, {size(live)} live. "
            + operators(kernel["origins"])
        )
        parts.append(
            f'<a href="#launch-{number}" tabindex="-1"><title>{_text(title)}</title>'
            f'<rect x="{x:.2f}" y="{bottom - tall:.2f}" width="{span:.2f}" '
            f'height="{tall:.2f}"/></a>'
        )
        x += span
    return (
        "<p>The intermediates alive during each launch. Select a bar to see its kernel.</p>"
        f'<svg viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="Live workspace over time, at most {size(peak)}">{"".join(parts)}</svg>'
    )


def _timeline(explanation: Explanation) -> str:
    """A lane for each engine, under one for the layers."""
    if not (cycles := explanation["accelerator"]["cycles"]):
        return "<p>The accelerator takes no cycles.</p>"
    width, left, lane = 1140, 110, 30
    lanes = {"layers": [], **{f"{name} ": each for name, each in explanation["timeline"].items()}}
    bottom = lane * len(lanes)
    parts = []
    for number, (name, shares) in enumerate(lanes.items(), 1):
        y = lane * number
        parts += [
            f'<path d="M{left} {y}H{width}"/>',
            f'<text x="{left - 6}" y="{y - 8}" text-anchor="end">{_text(name)}</text>',
        ]
        for position, share in enumerate(shares):
            span, tall = (width - left) / len(shares), (lane - 6) * share
            parts.append(
                f'<rect x="{left + position * span:.2f}" y="{y - tall:.2f}" width="{span:.2f}" '
                f'height="{tall:.2f}"/>'
            )
    for fraction, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        parts.append(
            f'<text x="{left + fraction * (width - left)}" y="{bottom + 16}" '
            f'text-anchor="{anchor}">{fraction * cycles:,.0f}</text>'
        )
    for number, layer in enumerate(explanation["layers"]):
        title = f"Layer {number}: {layer['cycles']:,} cycles. {operators(layer['origins'])}"
        x, span = ((width - left) * layer[key] / cycles for key in ("start", "cycles"))
        parts.append(
            f'<a href="#launch-{number}" tabindex="-1"><title>{_text(title)}</title>'
            f'<rect x="{left + x:.2f}" y="6" width="{span:.2f}" height="{lane - 6}"/></a>'
        )
    return (
        "<p>How busy each engine is, by cycle. Select a layer to see its row.</p>"
        f'<svg viewBox="0 0 {width} {bottom + 22}" role="img" '
        f'aria-label="The work of each engine over {cycles:,} cycles">{"".join(parts)}</svg>'
    )


def render(explanation: Explanation) -> str:
    style, script = (
        resources.files("sessile._explain").joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    name = _text(explanation["model"])
    view = simulation if "timeline" in explanation else tables
    if view is simulation:
        chart = f'<section id="timeline"><h2>Timeline</h2>{_timeline(explanation)}'
    else:
        chart = f'<section id="memory"><h2>Memory over time</h2>{_memory_chart(explanation)}'
    figures = "".join(
        f"<div><dt>{label}</dt><dd><b>{value}</b>{detail}</dd></div>"
        for label, value, detail in view.summary(explanation)
    )
    parts = view.tables(explanation)
    links = " ".join(f'<a href="#{_anchor(table)}">{table.title}</a>' for table in parts)
    sections = "\n".join(map(_section, parts))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: explained by Sessile</title>
<style>{style}</style>
</head>
<body>
<header><h1>{name}</h1>{_lines(view.setting(explanation))}</header>
<dl>{figures}</dl>
{chart}</section>
<nav>
<input type="search" aria-label="Filter" placeholder="Filter by node, operator, kernel or reason">
{links}
</nav>
{sections}
<script>{script}</script>
</body>
</html>
"""
