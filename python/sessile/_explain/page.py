"""An explanation as one HTML page, which loads nothing else. Every name goes through `_text`."""

import html
from importlib import resources

from sessile._explain.measurement import Explanation
from sessile._explain.tables import (
    Cell,
    Member,
    Row,
    Table,
    duration,
    operators,
    printable,
    setting,
    size,
    summary,
    tables,
)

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


def _section(table: Table) -> str:
    start = f'<section id="{table.title.lower().replace(" ", "-")}"><h2>{table.title}</h2>'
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


def render(explanation: Explanation) -> str:
    style, script = (
        resources.files("sessile._explain").joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    name = _text(explanation["model"])
    figures = "".join(
        f"<div><dt>{label}</dt><dd><b>{value}</b>{detail}</dd></div>"
        for label, value, detail in summary(explanation)
    )
    sections = "\n".join(map(_section, tables(explanation)))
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
<header><h1>{name}</h1>{_lines(setting(explanation))}</header>
<dl>{figures}</dl>
<section id="memory"><h2>Memory over time</h2>{_memory_chart(explanation)}</section>
<nav>
<input type="search" aria-label="Filter" placeholder="Filter by node, operator, kernel or reason">
<a href="#kernels">Kernels</a> <a href="#copies">Copies</a>
<a href="#virtual-tensors">Virtual tensors</a>
</nav>
{sections}
<script>{script}</script>
</body>
</html>
"""
