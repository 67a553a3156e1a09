"""Sets a suite's results beside the targets, and draws them."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from vllm_overlay.bench.deployments import MEAN_ROLES, count_rows
from vllm_overlay.bench.report import (
    CONSOLE,
    RUST_OVERLAY,
    median_of,
    print_report,
    rows_by_workload,
    token_rates,
)

_GAP_FLOOR_MS = 25


class Row(NamedTuple):
    label: str
    role: str
    by_server: dict[str, Any]

    def rate(self, server: str) -> float:
        return statistics.median(token_rates(self.by_server[server]))

    def speed_up(self, server: str = "overlay", over: str = "stock") -> float:
        """Over tuned stock means over the faster of that and stock."""
        return self.rate(server) / max(self.rate("stock"), self.rate(over))

    def over_stock(self, key: str, floor: float = 0) -> float:
        ours, theirs = (median_of(self.by_server[n], key) for n in ("overlay", "stock"))
        return ours / max(theirs, floor)


class Target(NamedTuple):
    name: str
    bound: float
    is_floor: bool
    values: dict[str, float]  # by row; the worst one counts


def _compared(suite: dict[str, Any]) -> dict[str, Any]:
    """The deployments in which every server has figures."""
    deployments = suite["deployments"].items()
    return {
        name: results
        for name, results in deployments
        if results["servers"].keys() >= {"stock", "overlay"}
        # Parts can be run in any order. Only the host platform has no tuned stock.
        and (
            "tuned" in results["servers"]
            or results["device"] == "host"
            or not results["roles"]
        )
    }


def _rows(compared: dict[str, Any]) -> Iterator[Row]:
    for name, results in compared.items():
        for workload, rows in rows_by_workload(results["servers"]).items():
            yield Row(f"{name} {workload}", results["roles"][workload], rows)


def _has_speeds(compared: dict[str, Any]) -> bool:
    return all(results["device"] != "host" for results in compared.values())


def _means(rows: list[Row]) -> Iterator[Target]:
    """A mean counts only when every one of its rows has been run."""
    comparisons = [
        ("over stock", 2.5, "overlay", "stock"),
        ("over tuned stock", 2, "overlay", "tuned"),
    ]
    if any(RUST_OVERLAY in row.by_server for row in rows):
        comparisons.append(("with Rust over tuned stock", 2, RUST_OVERLAY, "tuned"))
    for role in MEAN_ROLES:
        for name, bound, server, over in comparisons:
            ratios = [
                row.speed_up(server, over)
                for row in rows
                if row.role == role and server in row.by_server
            ]
            is_whole = len(ratios) == count_rows(role)
            mean = {"": statistics.geometric_mean(ratios)} if is_whole else {}
            yield Target(f"{role}: geometric mean, {name}", bound, True, mean)


def _targets(compared: dict[str, Any]) -> Iterator[Target]:
    def each(roles: Any, figure: Any) -> dict[str, float]:
        found = {row.label: figure(row) for row in _rows(compared) if row.role in roles}
        return {label: value for label, value in found.items() if not math.isnan(value)}

    def gpu_seconds(row: Row, server: str = "overlay") -> float:
        return row.by_server[server].get("gpu_seconds_per_token") or math.nan

    def by_server(key: str, names: Any) -> dict[str, float]:
        servers = {name: compared[name]["servers"] for name in compared.keys() & names}
        return {
            name: each["overlay"][key] / each["stock"][key]
            for name, each in servers.items()
            if key in each["overlay"]  # Servers that share the GPU have none.
        }

    yield from _means([*_rows(compared)])
    busy = each(MEAN_ROLES, lambda row: row.rate("overlay") * gpu_seconds(row))
    yield Target("share of time that the GPU is busy", 0.9, True, busy)
    cost = each(MEAN_ROLES, lambda row: gpu_seconds(row) / gpu_seconds(row, "stock"))
    yield Target("GPU time per token, over stock", 1.05, False, cost)
    yield Target("guard rows, over stock", 0.98, True, each(["guard"], Row.speed_up))
    yield Target("other rows, over stock", 1, True, each(["other"], Row.speed_up))
    first = each(["latency"], lambda row: row.over_stock("first_token_ms"))
    yield Target("time to first token, over stock", 1.1, False, first)
    gap = each(["latency"], lambda row: row.over_stock("gap_p99_ms", _GAP_FLOOR_MS))
    yield Target(f"p99 gap, over stock or {_GAP_FLOOR_MS} ms", 1, False, gap)
    start = by_server("startup_seconds", ["latency", "images", "defaults"])
    yield Target("warm start-up, over stock", 1.15, False, start)
    yield Target(
        "KV capacity, over stock", 0.98, True, by_server("kv_blocks", compared)
    )


def print_summary(suite: dict[str, Any]) -> None:
    compared = _compared(suite)
    for results in compared.values():
        print_report(results)
    if not compared or not _has_speeds(compared):
        return
    table = Table("target", "bound", "worst", "", "where", box=box.SIMPLE_HEAD)
    for name, bound, is_floor, values in _targets(compared):
        cells = ["", "not measured", ""]
        if values:
            where = (min if is_floor else max)(values, key=values.__getitem__)
            is_met = values[where] >= bound if is_floor else values[where] <= bound
            cells = [f"{values[where]:.3f}", "met" if is_met else "MISSED", where]
        table.add_row(name, f"at {'least' if is_floor else 'most'} {bound}", *cells)
    CONSOLE.print(table)


def draw_chart(suite: dict[str, Any], path: Path) -> None:
    import pygal  # Only now, so that a machine without it still gets its figures.

    def launches(row: Row, server: str) -> float:
        counts = row.by_server[server]["counts"]
        return counts["launches"] / max(counts["steps"], 1)

    def speed(row: Row, server: str) -> float:
        return row.rate(server) / row.rate("stock")

    compared = _compared(suite)
    rows = [row for row in _rows(compared) if row.role != "latency"][::-1]
    figure, title = launches, "Launches per decode step"
    if _has_speeds(compared):
        figure, title = speed, "Tokens per second over stock's"
    devices = ", ".join({results["device"] for results in compared.values()})
    chart = pygal.HorizontalBar(
        title=f"{title}, on {devices}",
        x_labels=[row.label for row in rows],
        height=160 + 48 * len(rows),
        legend_at_bottom=True,
        truncate_label=-1,
        js=[],
    )
    for server in dict.fromkeys(name for row in rows for name in row.by_server):
        bars = (server in r.by_server and round(figure(r, server), 2) for r in rows)
        chart.add(server, [bar or None for bar in bars])
    chart.render_to_file(path)
