"""The speed targets. Each function gives whether one is met and the figures that say so, or None without the data."""

import itertools
from collections.abc import Callable

from grid import Record
from results import Results, mean_ratio, name_of, where

Verdict = tuple[bool, str] | None
WORKSPACE_CAP_BYTES = 1.1 * 2**30


def each_within(cells: list[Record], limit: float, ratio: Callable[[Record], float], unit: str) -> Verdict:
    if not cells:
        return None
    within, worst = sum(ratio(cell) <= limit for cell in cells), max(cells, key=ratio)
    return within == len(cells), f"{within} of {len(cells)} are; at worst {ratio(worst):.2f} {unit} ({name_of(worst)})"


def no_slower(results: Results) -> Verdict:
    cells = [cell for cell in results.cells if "fastest" in cell]
    return each_within(cells, 1, lambda cell: cell["ours"] / cell["fastest"], "times its time")


def faster_than(results: Results, peer: str, least: float) -> Verdict:
    mean = mean_ratio(results.cells, peer, "ours")
    if mean is None:
        return None
    return mean >= least, f"{mean:.2f} times, over {sum(peer in cell for cell in results.cells)} cells"


def small_batches(results: Results) -> Verdict:
    cells = [cell for cell in results.cells if cell["tokens"] <= 64]
    return each_within(cells, 1, lambda cell: cell["ours"] / (1.15 * cell["memory_floor"] + 6), "times that")


def peak(results: Results) -> Verdict:
    cells = [cell for cell in where(results.cells, shape="mixtral", tokens=4096) if cell["format"].startswith("int4")]
    rates = {cell["format"]: cell["operations"] / cell["ours"] / 1e6 for cell in cells}
    if not rates:
        return None
    return min(rates.values()) >= 600, ", ".join(f"{rate:.0f} in `{format}`" for format, rate in rates.items())


def prefill(cells: list[Record]) -> list[Record]:
    return [cell for cell in cells if cell["tokens"] >= 256]


def prefill_mean(results: Results) -> Verdict:
    mean = mean_ratio(prefill(results.cells), "ours", "floor")
    return None if mean is None else (mean <= 1.6, f"{mean:.2f}")


def prefill_worst(results: Results) -> Verdict:
    return each_within(prefill(results.cells), 2.2, lambda cell: cell["ours"] / cell["floor"], "times")


def no_cliffs(results: Results) -> Verdict:
    """The first few tokens each bring experts of their own, and no kernel reads twice the bytes in 20% more time."""
    steps = [
        sweep | {"tokens": more, "rise": later / time, "allowed": max(1.2, more_bytes / size)}
        for sweep in results.raw.get("sweeps", [])
        for (tokens, size, time), (more, more_bytes, later) in itertools.pairwise(sweep["steps"])
        if more == tokens + 1
    ]
    if not steps:
        return None
    cliffs = sum(step["rise"] > step["allowed"] for step in steps)
    steep = sum(step["rise"] > 1.2 for step in steps)
    worst = max(steps, key=lambda step: step["rise"] / step["allowed"])
    return not cliffs, (
        f"Steps over 20%: {steep}, and beyond the growth in bytes: {cliffs}; "
        f"at worst {worst['rise'] - 1:.0%} (to {name_of(worst)})"
    )


def long_batches(results: Results) -> Verdict:
    cells = results.raw.get("long_batches", [])
    pairs = zip(where(cells, tokens=4096), where(cells, tokens=40960), strict=True)
    longer = [long | {"ratio": long["ours"] / short["ours"]} for short, long in pairs]
    return each_within(longer, 10, lambda cell: cell["ratio"], "times")


def workspace(results: Results) -> Verdict:
    most = max((cell["workspace_bytes"] for cell in results.raw.get("long_batches", [])), default=None)
    return None if most is None else (most <= WORKSPACE_CAP_BYTES, f"at most {most / 2**30:.2f} GiB")


def other_shapes(results: Results) -> Verdict:
    formats = {cell["format"] for cell in results.other_shapes}
    grid = [cell for cell in where(results.cells, routing="uniform") if cell["format"] in formats]
    outside, inside = mean_ratio(results.other_shapes, "ours", "floor"), mean_ratio(grid, "ours", "floor")
    if outside is None or inside is None:
        return None
    return outside <= 1.1 * inside, f"{outside:.2f} times the floor in geometric mean, against the grid's {inside:.2f}"


TARGETS: dict[str, Callable[[Results], Verdict]] = {
    "Every cell as fast as its fastest peer": no_slower,
    "1.3 times as fast as that peer, in geometric mean": lambda results: faster_than(results, "fastest", 1.3),
    "1.5 times as fast as Marlin": lambda results: faster_than(results, "marlin", 1.5),
    "Up to 64 tokens, every cell within 1.15 x the memory floor + 6 us": small_batches,
    "600 TFLOP/s on `mixtral` in int4 at 4096 tokens": peak,
    "From 256 tokens, 1.6 times the floor in geometric mean": prefill_mean,
    "From 256 tokens, every cell within 2.2 times the floor": prefill_worst,
    "Up to 8192 tokens, one more costs at most 20%, or what it adds to the bytes": no_cliffs,
    "40,960 tokens within ten times the time of 4096": long_batches,
    "A workspace within 1.1 GiB at 40,960 tokens": workspace,
    "Other shapes as near the floor, within a tenth": other_shapes,
}
