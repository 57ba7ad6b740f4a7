"""The figures of a search: its grid, the route that it took, and its winner."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pinfold.analysis.figures import figure_of, trace
from pinfold.analysis.tables import cell
from pinfold.project.ids.differences import shown
from pinfold.store.documents import Document

_MOST_PLANES = 6
_STAR = {"symbol": "star-open", "size": 30, "color": "#c2185b", "line": {"width": 2}}
_CROSS = {"symbol": "x", "size": 11, "color": "#222"}

Summary = Mapping[str, Any]


def search_figures(nodes: Sequence[Summary]) -> Iterator[Document]:
    """Yield a figure for a search of one axis, and otherwise one for each pair of its axes."""
    for search in (node for node in nodes if node.get("points")):
        axes = list(search["points"][0]["settings"])
        planes = itertools.combinations(axes, 2) if len(axes) > 1 else [(axes[0], None)]
        for across, up in itertools.islice(planes, _MOST_PLANES):
            yield _plane(search, across, up)


def _plane(search: Summary, across: str, up: str | None) -> Document:
    """Draw the points on two axes. Without `up`, the metric is the second."""
    points, kinds = search["points"], {}
    for axis in filter(None, (across, up)):
        kinds[axis] = _kind_of([point["settings"][axis] for point in points])
    sign = -1 if search["highest"] else 1
    finite = [point for point in points if point["value"] is not None]
    finite.sort(key=lambda point: sign * point["value"])
    worst = finite[-1]["value"] if finite else 0

    def place(point: Summary) -> tuple[Any, Any]:
        at = [
            html.escape(shown(point["settings"][axis]))
            if kind == "category"
            else point["settings"][axis]
            for axis, kind in kinds.items()
        ]
        return at[0], at[1] if up else worst if point["value"] is None else point["value"]

    def drawn(name: str, some: Sequence[Summary], **style: Any) -> Document:
        labels = [f"{point['nodes'][0]}: {cell(point['value']) or 'diverged'}" for point in some]
        x, y = zip(*map(place, some), strict=True) if some else ((), ())
        return trace(name, x, y, 0, labels, **style)

    # Where further axes put several points in one place, the best of them is drawn.
    visible = list({place(point): point for point in reversed(finite)}.values())
    taken = set(map(place, visible))
    diverged = [point for point in points if point["value"] is None and place(point) not in taken]
    scale_ends = [finite[n]["value"] for n in (0, 3 * len(finite) // 4)] if finite else []
    marker = {
        "symbol": "square",
        "size": 16,
        "color": [point["value"] for point in visible],
        # The worst quarter shares one colour, so that one blow-up does not hide all differences.
        "cmin": min(scale_ends, default=0),
        "cmax": max(scale_ends, default=0),
        "colorscale": "Viridis",
        "reversescale": not search["highest"],
        "showscale": bool(up),
    }
    route = [points[index] for index in search["route"]]
    is_final = search["state"] == "done"
    traces = [
        drawn("tried", visible, mode="markers", marker=marker),
        drawn("diverged", diverged, mode="markers", marker=_CROSS),
        drawn("path", route, mode="lines+markers", line={"color": "#e8710a", "width": 2}),
        drawn(
            "winner" if is_final else "best so far",
            route[-1:] if finite else [],
            mode="markers",
            marker=_STAR,
        ),
    ]
    note = f"Colour is {search['metric']}, and the path joins each best point to the next."
    figure = figure_of(
        f"The search {search['name']}",
        [drawing for drawing in traces if drawing["x"]],
        across,
        up or search["metric"],
        kinds[across],
        note + ("" if search["confirmed"] else " The optimum is not confirmed."),
    )
    for position, (side, kind) in enumerate(zip(("xaxis", "yaxis"), kinds.values(), strict=False)):
        ticks = sorted({place(point)[position] for point in points})
        figure["layout"][side] |= {"type": kind, "tickformat": "~g", "tickvals": ticks}
    return figure


def _kind_of(values: Sequence[object]) -> str:
    """Return the scale on which an axis's values lie evenly."""
    numbers = sorted({value for value in values if isinstance(value, int | float)})
    if not all(type(value) in (int, float) for value in values):
        return "category"
    gaps = [high - low for low, high in itertools.pairwise(numbers)]
    return "log" if numbers[0] > 0 and gaps and gaps[-1] > 1.05 * gaps[0] else "linear"
