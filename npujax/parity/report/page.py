"""A report as one HTML page. Every string of the user's goes through `_text`, and no script reads one."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from html import escape

from npujax.parity.measures import Measures
from npujax.parity.records import FAULTS, Check, Row, Run
from npujax.parity.report import plot, text

MAX_ROWS = 3000

_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1b2330, #e3e8ef);
  --dim: light-dark(#5d6879, #98a3b3);
  --page: light-dark(#fff, #14181f);
  --panel: light-dark(#f4f6f9, #1e242e); --rule: light-dark(#e1e5eb, #2e3642);
  --bad: light-dark(#c62f2f, #ff7b72); --good: light-dark(#1a7f4b, #56d18c); }
body { font: 14px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--page);
  max-width: 1200px; margin: 20px auto; padding: 0 20px; }
header { background: var(--panel); border-left: 5px solid var(--good); padding: 12px 16px; margin: 16px 0; }
header.failed { border-color: var(--bad); }
h1 { font-size: 17px; margin: 0 0 6px; overflow-wrap: anywhere; }
pre { font: 13px/1.5 ui-monospace, monospace; margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; }
figure { margin: 8px 0; } svg { width: 100%; display: block; } svg text { fill: var(--dim); font-size: 11px; }
.key { margin-left: 16px; color: var(--dim); }
.key i { display: inline-block; width: 9px; height: 9px; border-radius: 50%; margin-right: 5px; }
i.own, circle.own { background: #e69f00; fill: #e69f00; }
i.accumulated, circle.accumulated { background: #2b7bd4; fill: #2b7bd4; }
i.peak, circle.peak { background: #2a9d8f; fill: #2a9d8f; }
i.wide, circle.wide { background: #9aa5b480; fill: #9aa5b480; }
circle.fault { fill: var(--bad); } .grid { stroke: var(--rule); }
.culprit { stroke: var(--bad); } .ceiling { stroke: var(--dim); stroke-dasharray: 5 4; }
summary { font-weight: 600; cursor: pointer; margin: 10px 0 6px; }
.scroll { overflow: auto; max-height: 75vh; }
table { border-collapse: collapse; font-size: 12px; width: 100%; white-space: nowrap; }
th, td { padding: 3px 8px; text-align: left; border-bottom: 1px solid var(--rule); }
th { position: sticky; top: 0; background: var(--panel); }
th button { all: unset; cursor: pointer; } th button:focus-visible { outline: 2px solid; }
th[aria-sort=ascending] button::after { content: " \\25B2"; }
th[aria-sort=descending] button::after { content: " \\25BC"; }
td[data-n] { text-align: right; font-variant-numeric: tabular-nums; }
tr.fault { color: var(--bad); font-weight: 600; } tr.downstream { color: var(--dim); }
"""
_SCRIPT = """
for (const th of document.querySelectorAll("th")) th.addEventListener("click", () => {
  const body = th.closest("table").tBodies[0], sign = th.ariaSort === "descending" ? 1 : -1;
  for (const other of th.parentNode.cells) other.ariaSort = null;
  th.ariaSort = sign > 0 ? "ascending" : "descending";
  const key = cell => "n" in cell.dataset ? Number(cell.dataset.n) : cell.textContent;
  const rows = [...body.rows].map(row => [key(row.cells[th.cellIndex]), row]);
  rows.sort(([a], [b]) => sign * ((a > b) - (a < b)));
  body.append(...rows.map(([, row]) => row));
});
"""
_MEASURES = ("cosine", "max abs", "max rel", "≤ 1/1000", "≤ 5/1000", "ULPs")
_OP_HEADS = (
    *("#", "op", "status", "module", "line", "own error", "accumulated", "peak", "headroom", *_MEASURES),
    *("cosine so far", "flushed to 0", "precision", "reference", "inputs", "outputs", "source"),
)


def _text(content: str) -> str:
    return escape(text.printable(content))


def _cell(content: str, tip: str = "") -> str:
    return f'<td title="{_text(tip)}">{_text(content)}</td>' if tip else f"<td>{_text(content)}</td>"


def _number(x: float | None, spec: str = "") -> str:
    if x is None:
        return '<td data-n="Infinity"></td>'
    shown = format(x, spec) if spec else text.number(x)
    return f'<td data-n="{x if math.isfinite(x) else "Infinity"}">{shown}</td>'


def _measures(m: Measures) -> list[str]:
    shares = [_number(share, ".2%") for share in (m.within_1_1000, m.within_5_1000)]
    return [_number(m.cosine, ".6f"), _number(m.max_abs), _number(m.max_rel), *shares, _number(m.ulps)]


def _table(title: str, heads: Sequence[str], rows: Iterable[str], *, opened: bool = False) -> str:
    head = "".join(f"<th><button>{name}</button></th>" for name in heads)
    return (
        f'<details{" open" * opened}><summary>{title}</summary><div class="scroll"><table>'
        f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table></div></details>"
    )


def _op(row: Row) -> str:
    site, accumulated = row.site, row.accumulated
    cells = [
        *(_number(row.index, "d"), _cell(text.op_name(row)), _cell(row.status), _cell(site.module)),
        *(_cell(text.place(site), site.file), _number(row.own.error, ".1e"), _number(accumulated.l2, ".1e")),
        *(_number(row.peak), _number(row.headroom), *_measures(row.own), _number(accumulated.cosine, ".6f")),
        *(_number(row.underflowed, "d"), _cell(row.precision), _cell(row.reference)),
        *(_cell(", ".join(row.inputs)), _cell(", ".join(row.outputs)), _cell(site.source)),
    ]
    return f'<tr class="{"fault" if row.status in FAULTS else row.status}">{"".join(cells)}</tr>'


def _ops(run: Run) -> str:
    part = f" (the worst {MAX_ROWS:,}; the JSON has all)" * (len(run.ops) > MAX_ROWS)
    title = f"{text.count(len(run.ops), 'op')}, worst first{part}"
    return _table(title, _OP_HEADS, map(_op, text.ranked(run)[:MAX_ROWS]), opened=True) if run.ops else ""


def _checks(title: str, checks: list[Check]) -> str:
    def line(i: int, c: Check) -> str:
        cells = [_number(i, "d"), _cell(c.name), _number(c.eager.l2, ".1e")]
        if c.limit is not None:
            cells += [_number(c.graph.l2 if c.graph else None, ".1e"), _number(c.limit, ".1e")]
        return f"<tr>{''.join(cells + _measures(c.eager))}</tr>"

    if not checks:
        return ""
    heads = ("#", "name", "eager L2", *(() if checks[0].limit is None else ("graph L2", "limit")), *_MEASURES)
    return _table(title, heads, (line(i, check) for i, check in enumerate(checks[:MAX_ROWS])))


def _section(run: Run) -> str:
    headline, *lines = map(escape, text.verdict_lines(run))
    body = "\n".join(lines)
    return (
        f'<section><header class="{"passed" if run.finding is None else "failed"}"><h1>{headline}</h1>'
        f"<pre>{body}</pre></header>{plot.figures(run)}{_ops(run)}"
        f"{_checks('Outputs against the CPU', run.outputs)}"
        f"{_checks('Modules against the CPU', run.modules)}</section>"
    )


def render(runs: list[Run]) -> str:
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>npujax compare</title><style>{_STYLE}</style></head>"
        f"<body>{''.join(map(_section, runs))}<script>{_SCRIPT}</script></body></html>\n"
    )
