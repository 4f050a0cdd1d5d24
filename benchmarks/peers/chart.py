"""The table as an SVG: one panel of bars for each row that compares systems."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.peers.report import Summary, figure

_PANEL, _LABEL, _BAR, _LINE, _MARGIN = 520, 170, 280, 18, 16
_STYLE = (
    "text{font:12px sans-serif;fill:#1f2328}.title{font-weight:600}"
    ".ours{fill:#0969da}.peer{fill:#afb8c1}line{stroke:#1f2328}"
)


def draw(summaries: Sequence[Summary], caption: str) -> str:
    shapes, tops = [], [_MARGIN, _MARGIN]
    for summary in summaries:
        if len(summary["systems"]) > 1:
            column = tops.index(min(tops))
            place = f"translate({_MARGIN + column * _PANEL} {tops[column]})"
            shapes += [f'<g transform="{place}">', *_panel(summary), "</g>"]
            tops[column] += (len(summary["systems"]) + 2) * _LINE
    width, height = 2 * (_PANEL + _MARGIN), max(tops) + _LINE + _MARGIN
    note = f"Bars are medians, and lines span the runs. {caption}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">',
            f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            f'<text x="{_MARGIN}" y="{height - _MARGIN}">{escape(note)}</text></svg>\n',
        ]
    )


def _panel(summary: Summary) -> Iterator[str]:
    systems = summary["systems"]
    longest = max(value for entry in systems.values() for value in entry["values"])

    def x(value: float) -> float:
        return round(_LABEL + (_BAR * value / longest if value > 0 else 0), 1)

    title = f"{summary['title']}, {summary['model']} ({summary['unit']})"
    yield f'<text class="title" y="12">{escape(title)}</text>'
    for line, (system, entry) in enumerate(systems.items(), 1):
        top, kind = line * _LINE, "ours" if system.startswith("surefoot") else "peer"
        low, high = x(min(entry["values"])), x(max(entry["values"]))
        length = max(1, x(entry["median"]) - _LABEL)
        yield (
            f'<text y="{top + 12}">{system}</text>'
            f'<rect class="{kind}" x="{_LABEL}" y="{top + 1}" width="{length:.1f}" height="14"/>'
            f'<line x1="{low}" x2="{high}" y1="{top + 8}" y2="{top + 8}"/>'
            f'<text x="{high + 5}" y="{top + 12}">{figure(entry["median"])}</text>'
        )
