"""The command line of a benchmark that records a run beside itself, and plots it for the docs."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gpuloss
from benchmarks.report import DOCS

Run = dict[str, Any]


def main(
    name: str, about: str | None, measure: Callable[[], Run], draw: Callable[[Run, Path], None]
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=about)
    parser.add_argument("--plot-only", action="store_true", help="from the recorded run")
    recorded = Path(__file__).parent / f"{name}.json"
    if not parser.parse_args().plot_only:
        if not torch.cuda.is_available():
            sys.exit("The benchmarks need a CUDA GPU.")
        with gpuloss.backend("native"):
            recorded.write_text(json.dumps(measure()) + "\n")
    draw(json.loads(recorded.read_text()), DOCS / f"{name.replace('_', '-')}.png")
