"""Writes the tables and the chart of docs/benchmarks.md and the README from recorded runs."""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Run = dict[str, Any]
Columns = dict[str, Callable[[Result], str]]

DOCS = Path(__file__).parent.parent / "docs"
README = DOCS.parent / "README.md"
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0}
_YARDSTICKS = ("sum", "products")  # timed beside the contenders, and no rivals
_NOISE = 1.03
# The README's names for the workloads that it shows.
_HEADLINES = {
    "token cross-entropy 8192x131072 bfloat16": "Cross-entropy",
    "Jensen-Shannon 4096x131072 bfloat16": "Jensen-Shannon",
    "cross-entropy 16x19x512x1024 float32": "Cross-entropy, images",
    "Dice + CE 2x105x96x96x96 bfloat16": "Dice + cross-entropy",
    "MSE 16384x8192 float32": "MSE",
    "BCE with logits 16384x8192 float32": "BCE with logits",
    "triplet 16384x8192 float32": "Triplet",
    "PPO 16384x8192 float32": "PPO policy",
    "negative binomial 16384x8192 float32": "Negative binomial",
    "CTC from logits 64x400x80x1024 float32": "CTC",
    "RNN-T 16x300x60x1024 float32": "RNN-T",
    "FastAP 16384x512 float32": "FastAP",
    "CLIP 32768x768 bfloat16": "CLIP",
    "ArcFace under autocast 1024x512x1000000 float32": "ArcFace",
}
_HEADLINE_HEAD = " 8192x4096x128256 bfloat16"
_GROUPS = {
    "heads": "With the linear layer, as tokens x features x classes",
    "tokens": "Logits of a language model",
    "large": "Other shapes and upstream gradients",
    "segments": "Segmentation",
    "sequences": "Speech and OCR, as sequences x frames x labels x classes",
    "products": "All pairs of embeddings, as rows x features",
}


def _rounded(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def _speed_up(result: Result, key: str, contender: str) -> float:
    ratio: float = result[key].get(contender, float("nan")) / result[key]["gpuloss"]
    return ratio


def share_of_limit(result: Result, name: str = "step", decimals: int = 0) -> str:
    limit = result.get("limit_us", {}).get(name, 0)
    # Reading only the labels takes less than a launch.
    return f"{limit / result[f'{name}_us']['gpuloss']:.{decimals}%}" if limit > 1 else ""


def _table(rows: Iterable[Result], columns: Columns) -> str:
    lines = [["Workload", *columns], ["---", *("--:" for _ in columns)]]
    lines += [[row["name"], *(cell(row) for cell in columns.values())] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _steps(results: list[Result], unit: float = 1, digits: int = 0) -> Columns:
    """Each contender's time, and its peak in brackets."""

    def cell(name: str, result: Result) -> str:
        if name not in result["step_us"]:
            return ""
        time, peak = result["step_us"][name] / unit, result["step_peak_mib"].get(name)
        return f"{time:.{digits}f}" + ("" if peak is None else f" ({peak:.0f})")

    names = dict.fromkeys(name for result in results for name in result["step_us"])
    return {name: partial(cell, name) for name in names}


def _of_group(results: list[Result]) -> str:
    columns = _steps(results)
    if "products" in columns:
        columns["Bare products"] = columns.pop("products")
    if any("limit_us" in result for result in results):
        columns["Of the limit"] = share_of_limit
    return _table(results, columns | {"Forward": lambda r: _rounded(r["forward_us"]["gpuloss"])})


def _in_both_dtypes(results: list[Result]) -> list[Result]:
    large = {result["name"]: result for result in results if result["group"] == "large"}
    stems = (name.removesuffix(" float32") for name in large if name.endswith(" float32"))
    return [
        {"name": stem, **{dtype: large[f"{stem} {dtype}"] for dtype in ("float32", "bfloat16")}}
        for stem in stems
        if f"{stem} bfloat16" in large
    ]


def _by_dtype(rows: list[Result]) -> str:
    def cell(dtype: str, row: Result) -> str:
        result = row[dtype]
        rivals = (f"{_speed_up(result, 'step_us', name):.1f}x" for name in ("eager", "compile"))
        parts = [_rounded(result["step_us"]["gpuloss"]), *rivals, share_of_limit(result)]
        return ", ".join(parts).replace("nanx", "-")

    return _table(rows, {dtype: partial(cell, dtype) for dtype in ("float32", "bfloat16")})


def _ranges(results: list[Result]) -> str:
    """A line for all losses of a shape, since the host's time is much the same for each."""
    by_shape: dict[str, list[Result]] = {}
    for result in results:
        by_shape.setdefault(result["name"].split()[-2], []).append(result)
    rows = [
        {"name": own[0]["name"] if len(own) == 1 else f"{len(own)} losses, {shape}", "all": own}
        for shape, own in by_shape.items()
    ]

    def span(measure: Callable[[Result], float], form: str, row: Result) -> str:
        values = sorted(map(measure, row["all"]))
        return " to ".join(dict.fromkeys(format(x, form) for x in (values[0], values[-1])))

    return _table(
        rows,
        {
            "Forward": partial(span, lambda r: r["forward_us"]["gpuloss"], ".0f"),
            "Eager's": partial(span, lambda r: r["forward_us"]["eager"], ".0f"),
            "Step": partial(span, lambda r: r["step_us"]["gpuloss"], ".0f"),
            "Eager's step": partial(span, lambda r: r["step_us"]["eager"], ".0f"),
            "In `sum` steps": partial(span, lambda r: 1 / _speed_up(r, "step_us", "sum"), ".2f"),
        },
    )


def _lags(results: list[Result], key: str) -> str:
    """Every workload in which some contender is ahead."""
    rows = []
    for result in results:
        times = {name: time for name, time in result[key].items() if name not in _YARDSTICKS}
        best = min(times, key=times.__getitem__)
        if times["gpuloss"] > _NOISE * times[best]:
            rows.append({"name": result["name"], "best": best, **times})
    columns: Columns = {
        "gpuloss, µs": lambda r: _rounded(r["gpuloss"]),
        "Ahead": lambda r: f"{r['best']} {_rounded(r[r['best']])}",
    }
    return _table(rows, columns)


def _source(run: Run) -> str:
    rates = dict.fromkeys(f"{rate / 1e12:.2f}" for rate in run["copy_bytes_per_second"])
    copy = f"a copy at {' or '.join(rates)} TB/s"
    return f"{run['gpu']}, torch {run['torch']}, {run['date']}, {copy}.\n"


def _sections(run: Run) -> Iterator[str]:
    results = run["results"]
    paired = _in_both_dtypes(results)
    shown = {row[dtype]["name"] for row in paired for dtype in ("float32", "bfloat16")}
    if paired:
        legend = "A cell has the step's time, its speed-up over eager and over compile, and its"
        yield f"### Bound by memory\n\n{legend} share of the limit.\n\n{_by_dtype(paired)}"
    for group, title in _GROUPS.items():
        if own := [r for r in results if r["group"] == group and r["name"] not in shown]:
            yield f"### {title}\n\n{_of_group(own)}"
    if small := [result for result in results if result["group"] == "small"]:
        yield f"### Small inputs, where the host's time decides\n\n{_ranges(small)}"


def _headlines(results: list[Result]) -> list[Result]:
    by_name = {result["name"]: result for result in results}
    return [
        by_name[name] | {"name": title, "input": re.findall(r"\d+x\S+ \w+", name)[0]}
        for name, title in _HEADLINES.items()
        if name in by_name
    ]


def recorded_runs() -> list[Run]:
    files = sorted((Path(__file__).parent / "results").glob("*.json"), reverse=True)
    return [json.loads(file.read_text()) for file in files if not file.stem.endswith("-partial")]


def _all_results(runs: list[Run]) -> list[Result]:
    return [result for run in runs for result in run["results"]]


def blocks(runs: list[Run]) -> dict[str, str]:
    """The text that goes between `<!-- name -->` and `<!-- end -->`."""
    results = _all_results(runs)
    headlines = _headlines(results)
    times = _steps(headlines, 1000, 2)
    heads = [
        result | {"name": result["name"].removesuffix(_HEADLINE_HEAD)}
        for result in results
        if result["name"].endswith(_HEADLINE_HEAD)
    ]
    of_heads = {x: cell for x, cell in _steps(heads, 1000, 1).items() if x not in _YARDSTICKS}
    return {
        "results": "\n".join(part for run in runs for part in (_source(run), *_sections(run))),
        "headlines": _table(
            headlines,
            {"Input": lambda r: r["input"]}
            | {name: times[name] for name in ("gpuloss", "compile", "eager")}
            | {"Of the limit": share_of_limit},
        ),
        "heads": _table(heads, of_heads),
        "slower steps": _lags(results, "step_us"),
        "slower forwards": _lags(results, "forward_us"),
    }


def filled(page: Path, texts: dict[str, str]) -> str:
    marked = re.compile(r"(<!-- ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: match[1] + texts[match[2]] + match[3], page.read_text())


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
    parser.parse_args()
    runs = recorded_runs()
    for page in (README, DOCS / "benchmarks.md"):
        page.write_text(filled(page, blocks(runs)))
    _draw_chart(_headlines(_all_results(runs)), "Speed-up of a step", DOCS / "headlines.png")


if __name__ == "__main__":
    main()
