"""Laying stored nodes out as a picture: a column for each stage, and a curve for each input."""

import collections
from collections.abc import Sequence
from typing import TypedDict

from pinfold.store.needs import ancestry, stored_inputs
from pinfold.store.runs import NodeFolder, is_artifact

_HEIGHT, _ROW, _GAP, _LETTER, _PADDING = 42, 56, 64, 7.5, 24


class Box(TypedDict):
    name: str
    id: str
    kind: str
    state: str
    x: float
    y: float
    width: float
    height: float


class Edge(TypedDict):
    path: str
    """The curve, as SVG's path data."""
    title: str


class Drawing(TypedDict):
    boxes: list[Box]
    edges: list[Edge]
    width: float
    height: float


def draw_graph(folders: Sequence[NodeFolder]) -> Drawing | None:
    """Lay out these nodes and their ancestors. Return None if all are independent runs."""
    nodes = {record["id"]: (folder, record) for folder, record in ancestry(folders)}
    needs = {
        name: {s: stored.id for s, stored in stored_inputs(record).items() if stored.id in nodes}
        for name, (_, record) in nodes.items()
    }
    if not any(needs.values()) and not any(is_artifact(record) for _, record in nodes.values()):
        return None
    stages: dict[str, int] = {}
    columns = collections.defaultdict(list)
    for name in nodes:
        stages[name] = max(
            (stages.get(input_id, 0) + 1 for input_id in needs[name].values()), default=0
        )
        columns[stages[name]].append(name)
    tallest = max(map(len, columns.values()))
    boxes: dict[str, Box] = {}
    left = 1.0
    for names in (columns[stage] for stage in sorted(columns)):
        width = _PADDING + _LETTER * max(26, *(len(nodes[name][1]["name"]) for name in names))
        for row, name in enumerate(names):
            folder, record = nodes[name]
            boxes[name] = {
                "name": record["name"],
                "id": name,
                "kind": "function" if is_artifact(record) else "run",
                "state": folder.status().state,
                "x": left,
                "y": 1 + _ROW * (row + (tallest - len(names)) / 2),
                "width": width,
                "height": _HEIGHT,
            }
        left += width + _GAP
    edges = [
        _edge(boxes[other], boxes[name], [s for s in needs[name] if needs[name][s] == other])
        for name in nodes
        for other in dict.fromkeys(needs[name].values())
    ]
    height = _ROW * (tallest - 1) + _HEIGHT + 2
    return Drawing(boxes=list(boxes.values()), edges=edges, width=left - _GAP + 1, height=height)


def _edge(start: Box, end: Box, settings: list[str]) -> Edge:
    x1, y1 = start["x"] + start["width"], start["y"] + _HEIGHT / 2
    x2, y2 = end["x"], end["y"] + _HEIGHT / 2
    return {
        "path": f"M{x1},{y1} C{x1 + _GAP / 2},{y1} {x2 - _GAP / 2},{y2} {x2},{y2}",
        "title": f"{start['name']} is {', '.join(settings)} of {end['name']}",
    }
