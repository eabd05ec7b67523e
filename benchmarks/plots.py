"""The command line of a benchmark that records a run beside itself, and plots it for the docs."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpuloss
from benchmarks import timing
from benchmarks.report import DOCS

Run = dict[str, Any]


def main(
    name: str, about: str | None, measure: Callable[[int], Run], draw: Callable[[Run, Path], None]
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=about)
    parser.add_argument("--plot-only", action="store_true", help="from the recorded run")
    recorded = Path(__file__).parent / f"{name}.json"
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile")
    options = parser.parse_args()
    if not options.plot_only:
        timing.require_gpu()
        with gpuloss.backend("native"):
            recorded.write_text(json.dumps(measure(options.jobs)) + "\n")
    draw(json.loads(recorded.read_text()), DOCS / f"{name.replace('_', '-')}.png")
