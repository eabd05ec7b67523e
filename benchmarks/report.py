"""Writes the tables and charts of docs/benchmarks.md and the README from recorded runs."""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Result = dict[str, Any]

DOCS = Path(__file__).parent.parent / "docs"
README = DOCS.parent / "README.md"
_GENERATED = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0}
_PASSES = ("forward_us", "step_us")
# The README's names for the workloads that it shows. Ties and losses to compile are among them.
_HEADLINES = {
    "token cross-entropy 8192x131072 bfloat16": "Cross-entropy",
    "Jensen-Shannon 4096x131072 bfloat16": "Jensen-Shannon",
    "cross-entropy 16x19x512x1024 float32": "Cross-entropy, images",
    "Dice + CE 2x105x96x96x96 bfloat16": "Dice + cross-entropy",
    "MSE 16384x8192 float32": "MSE",
    "BCE with logits 16384x8192 float32": "BCE with logits",
    "Gaussian 16384x8192 float32": "Gaussian NLL",
    "triplet 16384x8192 float32": "Triplet",
    "chi-square 16384x16384 float32": "Chi-square",
    "PPO 16384x8192 float32": "PPO policy",
    "negative binomial 16384x8192 float32": "Negative binomial",
    "FastAP 16384x512 float32": "FastAP",
    "CLIP 32768x768 bfloat16": "CLIP",
}


def _times(contender: str) -> Callable[[Result], str]:
    def cell(result: Result) -> str:
        if contender not in result["forward_us"]:
            return ""
        times = (result[key][contender] for key in _PASSES)
        return " / ".join(f"{time:.1f}" if time < 100 else f"{time:.0f}" for time in times)

    return cell


def _speed_up(result: Result, key: str, contender: str) -> float:
    ratio: float = result[key].get(contender, float("nan")) / result[key]["gpuloss"]
    return ratio


def share_of_limit(result: Result, decimals: int = 0) -> str:
    limits = result["limit_us"]
    shares = {name: limit / result[f"{name}_us"]["gpuloss"] for name, limit in limits.items()}
    # Reading only the labels takes less than a launch.
    return " / ".join(
        f"{shares[name]:.{decimals}%}" if limits[name] > 1 else "-" for name in limits
    )


def _peaks(result: Result) -> str:
    return " / ".join(f"{peak:.0f}" for peak in result["step_peak_mib"].values())


def _table(results: Iterable[Result], columns: dict[str, Callable[[Result], str]]) -> str:
    rows = [["Workload", *columns], ["---", *("--:" for _ in columns)]]
    rows += [[result["name"], *(cell(result) for cell in columns.values())] for result in results]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


_AGAINST_COMPILE: dict[str, Callable[[Result], str]] = {
    "Step, over compile": lambda r: f"{_speed_up(r, 'step_us', 'compile'):.1f}x",
    "Peak MiB": _peaks,
}
_OF_PRODUCTS: dict[str, Callable[[Result], str]] = {
    **_AGAINST_COMPILE,
    "Step, over compile": lambda r: f"{_speed_up(r, 'step_us', 'compile'):.2f}x",
}
_GROUPS: dict[str, tuple[str, dict[str, Callable[[Result], str]]]] = {
    "small": (
        "Small inputs, where the host's time decides",
        {
            "Forward, over eager": lambda r: f"{_speed_up(r, 'forward_us', 'eager'):.1f}x",
            "Step, in `sum` steps": lambda r: f"{1 / _speed_up(r, 'step_us', 'sum'):.2f}",
        },
    ),
    "large": (
        "Large inputs, where memory decides",
        {"Of the limit": share_of_limit, "Peak MiB": _peaks},
    ),
    "tokens": ("Tokens of a language model", {"Of the limit": share_of_limit, **_AGAINST_COMPILE}),
    "segments": ("Segmentation", {"Of the limit": share_of_limit, **_AGAINST_COMPILE}),
    "sequences": (
        "Speech and OCR, as sequences x frames x labels x classes",
        {
            "Of the limit": lambda r: share_of_limit(r) if "limit_us" in r else "",
            "Step, over eager": lambda r: f"{_speed_up(r, 'step_us', 'eager'):.1f}x",
            "Peak MiB": _peaks,
        },
    ),
    "products": ("All pairs of embeddings, as rows x features", _OF_PRODUCTS),
    "heads": (
        "With the linear layer, as tokens x features x classes",
        {
            "Bare products": _times("products"),
            **_OF_PRODUCTS,
        },
    ),
}


def _tables(run: dict[str, Any]) -> list[str]:
    rates = dict.fromkeys(f"{rate / 1e12:.2f}" for rate in run["copy_bytes_per_second"])
    source = (
        f"{run['gpu']}, torch {run['torch']}, {run['date']}, a copy at {' or '.join(rates)} TB/s.\n"
    )
    parts = []
    for group, (title, summaries) in _GROUPS.items():
        results = [result for result in run["results"] if result["group"] == group]
        times = {name: _times(name) for result in results for name in result["forward_us"]}
        times = {name: times[name] for name in times if name not in ("sum", "products")}
        if results:
            parts += [f"### {title}\n", source, _table(results, times | summaries)]
    return parts


def markdown(runs: Iterable[dict[str, Any]]) -> str:
    return "\n".join(part for run in runs for part in _tables(run))


def _headlines(run: dict[str, Any]) -> list[Result]:
    by_name = {result["name"]: result for result in run["results"]}
    return [
        by_name[name] | {"name": title, "input": re.findall(r"\d+x\S+ \w+", name)[0]}
        for name, title in _HEADLINES.items()
        if name in by_name
    ]


def headline_markdown(run: dict[str, Any]) -> str:
    columns: dict[str, Callable[[Result], str]] = {
        "Input": lambda r: r["input"],
        "Step, ms": lambda r: f"{r['step_us']['gpuloss'] / 1000:.2f}",
        "Of the memory limit": lambda r: (
            "" if r["group"] == "products" else share_of_limit(r).split(" / ")[-1]
        ),
    }
    return _table(_headlines(run), columns)


def _large_in_float32(run: dict[str, Any]) -> list[Result]:
    return [
        result | {"name": result["name"].removesuffix(" float32")}
        for result in run["results"]
        if result["group"] in ("large", "products") and result["name"].endswith("float32")
    ]


def _rewrite(page: Path, tables: str) -> None:
    page.write_text(_GENERATED.sub(lambda match: match[1] + tables + match[2], page.read_text()))


def _draw_chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for contender, offset in (("eager", -0.2), ("compile", 0.2)):
        ratios = [_speed_up(result, "step_us", contender) for result in results]
        places = [index + offset for index in range(len(results))]
        bars = axes.barh(places, ratios, height=0.4, label=f"over {contender}")
        axes.bar_label(
            bars, fmt=lambda x: f"{x:.{1 + (x < 1)}f}", padding=2, fontsize=7, bbox=_LABEL_BOX
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.08)
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.set_yticks(range(len(results)), [result["name"] for result in results], fontsize=8)
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_title(title, fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the first has the headlines")
    runs = [json.loads(file.read_text()) for file in parser.parse_args().results]
    run = runs[0]
    _rewrite(DOCS / "benchmarks.md", markdown(runs))
    _rewrite(README, headline_markdown(run))
    gpu = run["gpu"]
    _draw_chart(_large_in_float32(run), f"Speed-up of a float32 step, {gpu}", DOCS / "speed-up.png")
    _draw_chart(_headlines(run), f"Speed-up of a step, {gpu}", DOCS / "headlines.png")


if __name__ == "__main__":
    main()
