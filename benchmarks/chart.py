"""Draw the JSON of a race as an SVG chart: each engine's speed on each model, relative to eager PyTorch."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES

COLOURS = {"tcc": "#c2410c", "onnxruntime": "#2563eb", "openvino": "#0d9488", "inductor": "#94a3b8"}
LEFT, TOP, WIDTH, BAR, GAP = 150, 56, 560, 11, 12
LONGEST = 6  # a bar is cut off here, and its label tells the rest


def _shapes(models: dict[str, Any]) -> Iterator[str]:
    yield f'<text x="{LEFT}" y="18" font-weight="bold">Speed relative to eager PyTorch (longer is faster)</text>'
    for number, (engine, colour) in enumerate(COLOURS.items()):
        yield f'<rect x="{LEFT + 130 * number}" y="30" width="{BAR}" height="{BAR}" fill="{colour}"/>'
        yield f'<text x="{LEFT + 130 * number + BAR + 5}" y="40">{ENGINES[engine].title}</text>'
    y = TOP
    for model, heat in models.items():
        yield f'<text x="{LEFT - 8}" y="{y + 2 * BAR + 4}" text-anchor="end">{escape(model)}</text>'
        for engine, colour in COLOURS.items():
            if latency := heat["engines"].get(engine, {}).get("latency_ms"):
                speed = heat["engines"]["eager"]["latency_ms"] / latency
                length = round(WIDTH * min(speed, LONGEST) / LONGEST)
                yield f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>'
                yield f'<text x="{LEFT + length + 4}" y="{y + BAR - 2}" font-size="10">{speed:.1f}×</text>'
            y += BAR
        y += GAP


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="what `benchmarks.race --json` wrote")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    models = json.loads(args.results.read_text())["models"]
    size = f'width="{LEFT + WIDTH + 50}" height="{TOP + len(models) * (len(COLOURS) * BAR + GAP)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    args.picture.write_text("\n".join([head, f'<rect {size} fill="white"/>', *_shapes(models), "</svg>\n"]))


if __name__ == "__main__":
    main()
