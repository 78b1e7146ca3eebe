"""The frame of a page. It has no script, and its policy forbids the browser to load anything."""

from collections.abc import Iterable

from planner.explain.html.markup import Markup, tag

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { max-width: 1140px; margin: 20px auto; padding: 0 16px; background: #fff; color: #1c2128;
  font: 14px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 }
h2 { font-size: 16px; margin: 16px 0 4px; padding-top: 10px; border-top: 1px solid #d8dce2 }
p { margin: 4px 0 }
pre { margin: 4px 0; font-size: 13px; white-space: pre-wrap }
figure { margin: 6px 0 }
figcaption, .legend, .note, th { color: #57606a; font-size: 13px }
figcaption b { color: #1c2128 }
.row { display: flex; flex-wrap: wrap; gap: 0 10px }
.row figure { width: 372px }
svg { display: block; max-width: 100% }
text { font-size: 11px; fill: #57606a }
.sharp { image-rendering: pixelated }
.frame, .boundary, .turn, .critical { fill: none; stroke: #c4c9d1; pointer-events: none }
.boundary { stroke: #1c2128; stroke-opacity: .25 }
.turn { stroke: #1c2128; stroke-dasharray: 4 3 }
.critical { stroke: #111; stroke-width: 1.2 }
.hint { fill: transparent }
.bars { fill: #8294ab }
.legend { margin: 0 0 0 58px }
.legend span { margin-right: 10px; white-space: nowrap }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 4px; vertical-align: middle }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 12px; text-align: right; font-weight: normal }
tr > :nth-child(-n + 2), tr > :nth-last-child(-n + 2) { text-align: left }
tbody tr:first-child td { background: #e6f3e9; font-weight: 600 }
.stack { display: flex; position: relative; height: 26px; margin: 4px 0; background: #f4f5f7 }
.stack hr { position: absolute; top: -4px; height: 34px; margin: 0; border: 0; border-left: 2px solid #1c2128 }
.job .legend { margin: 0; display: flex; flex-wrap: wrap }
td i { display: block; height: 9px; background: #8294ab }
</style>
"""


def page(title: str, parts: Iterable[Markup]) -> str:
    return "\n".join([_HEAD + tag("title", title), "<body>", tag("h1", title), *parts, "</body>", "</html>", ""])
