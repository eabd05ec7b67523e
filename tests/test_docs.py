"""The docs' figures come from a recorded run."""

import json

from benchmarks import report


def test_benchmark_tables_match_a_recorded_run():
    page = (report.DOCS / "benchmarks.md").read_text()
    files = (report.DOCS.parent / "benchmarks/results").glob("*.json")
    assert any(report.markdown(json.loads(file.read_text())) in page for file in files)
