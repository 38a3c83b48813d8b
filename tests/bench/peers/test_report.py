"""Runs report.py on made-up results whose verdicts were worked out by hand."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from grid import Record, save

INT4 = {"shape": "mixtral", "format": "int4-g128"}


def made_up() -> Record:
    """The floors are 100, 2000 and 1000 us: the first from memory, the others from arithmetic."""
    cell = INT4 | {"routing": "uniform", "bytes": 2e8, "tokens": 4096, "operations": 1e12}
    return {
        "versions": {"vllm": "1"},
        "failures": ["triton: it broke"],
        "device": "H100",
        "read_bytes_per_second": 2e12,
        "operations_per_second": 9e14,
        "product_operations_per_second": {"bf16": 5e14, "fp8": 1e15},
        "cells": [
            cell | {"tokens": 1, "operations": 1e9, "ours": 120, "marlin": 240, "humming": 60},
            cell | {"ours": 2000, "marlin": 16000},
            cell | {"format": "fp8-block", "ours": 2250, "humming": 4500},
        ],
        "sweeps": [INT4 | {"steps": [[1, 10, 10], [2, 20, 19], [64, 40, 50], [65, 40, 65]]}],
    }


class Report(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def report(self, results: Record, *arguments: str) -> subprocess.CompletedProcess[str]:
        save(results, self.folder / "results.json")
        command = [sys.executable, "-B", str(Path(__file__).resolve().with_name("report.py")), "results.json"]
        return subprocess.run([*command, *arguments], cwd=self.folder, capture_output=True, text=True)

    def test_verdicts_and_tables(self) -> None:
        text = self.report(made_up()).stdout
        for expected in (
            "fastest peer | **missed** | 2 of 3 are; at worst 2.00 times its time (`mixtral`, `int4-g128`, 1 token)",
            "in geometric mean | met | 2.00 times, over 3 cells",
            "Marlin | met | 4.00 times, over 2 cells",
            "+ 6 us | met | 1 of 1 are; at worst 0.99",
            "4096 tokens | **missed** | 500 in `int4-g128`",
            "in geometric mean | met | 1.50 |",
            "2.2 times the floor | **missed** | 1 of 2 are; at worst 2.25",
            "**missed** | Steps over 20%: 2, and beyond the growth in bytes: 1; at worst 30% (to",
            "at 40,960 tokens | not measured",
            "| `int4-g128` | `mixtral` | 120 (60.0 H) | **2000** (16000 M) |",
            "| 4-bit | Humming | 0.50 | - | 0.50 |",
            "| Failed | triton: it broke |",
        ):
            self.assertIn(expected, text)

    def test_a_page_keeps_its_prose(self) -> None:
        page = self.folder / "page.md"
        page.write_text("Before.\n<!-- report: headline -->\nstale\n<!-- end -->\nAfter.\n")
        self.assertEqual(self.report(made_up(), "page.md").returncode, 0)
        self.assertRegex(
            page.read_text(),
            r"\ABefore.\n<!-- report: headline -->\n\n(\|.*\n){3}\n.*H is Humming.*\n\n<!-- end -->\nAfter.\n",
        )

    def test_the_chart_has_a_point_for_each_time(self) -> None:
        self.report(made_up(), "--chart", "chart.svg")
        self.assertEqual(len(ElementTree.parse(self.folder / "chart.svg").findall("{*}circle")), 7)

    def test_a_wrong_output_of_ours_is_never_reported(self) -> None:
        results = made_up()
        results["cells"][1]["ours"] = None
        done = self.report(results)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertIn("our output was wrong for `mixtral`, `int4-g128`, 4096 tokens", done.stderr)


if __name__ == "__main__":
    unittest.main()
