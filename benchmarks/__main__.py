"""Times gpuloss beside eager torch, torch.compile and the installed peers."""

import argparse
import datetime
import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpuloss
from benchmarks import timing, workers
from benchmarks.measure import prepare
from benchmarks.report import share_of_limit
from benchmarks.workloads import WORKLOADS


def _summary(result: dict[str, Any]) -> str:
    forward, step = result["forward_us"], result["step_us"]
    parts = [f"{name} {forward.get(name, 0):.1f} / {step[name]:.1f}" for name in step]
    if "limit_us" in result:
        parts.insert(1, f"of the limit {share_of_limit(result, decimals=1)}")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on workload names")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders, such as compile")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<GPU>.json")
    parser.add_argument("--resume", action="store_true", help="keep the rows in the output")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    options = parser.parse_args()
    chosen = [workload for workload in WORKLOADS if re.search(options.only, workload.name)]
    if not chosen:
        parser.error(f"no workload matches {options.only!r}")
    timing.require_gpu()

    gpu, bandwidth = torch.cuda.get_device_name(), timing.copy_bandwidth()
    print(f"{gpu}, copy at {bandwidth / 1e12:.2f} TB/s. Microseconds, forward / step.", flush=True)
    # A partial run must not replace the figures that the docs are made from.
    stem = re.sub(r"\W+", "-", gpu.lower()) + ("-partial" if options.only or options.skip else "")
    output = options.output or Path(__file__).parent / "results" / f"{stem}.json"
    run: dict[str, Any] = {
        "gpu": gpu,
        "torch": torch.__version__,
        "gpuloss": gpuloss.__version__,
        "date": datetime.date.today().isoformat(),
        "copy_bytes_per_second": [bandwidth],
        "results": [],
    }
    if options.resume:
        earlier = json.loads(output.read_text())
        if any(earlier[key] != run[key] for key in ("gpu", "torch", "gpuloss")):
            sys.exit(f"{output} is from another GPU or version.")
        for key in ("copy_bytes_per_second", "results"):
            run[key] = earlier[key] + run[key]
        done = {result["name"] for result in run["results"]}
        chosen = [workload for workload in chosen if workload.name not in done]
    output.parent.mkdir(parents=True, exist_ok=True)
    order = [workload.name for workload in WORKLOADS]
    results = workers.in_turns(partial(prepare, bandwidth, options.skip), chosen, options.jobs)
    for number, (workload, result) in enumerate(results, 1):
        print(f"[{number}/{len(chosen)}] {workload.name}: {_summary(result)}", flush=True)
        run["results"] = sorted([*run["results"], result], key=lambda x: order.index(x["name"]))
        output.write_text(json.dumps(run, indent=1) + "\n")
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
