"""Prints saved results as a table."""

import statistics
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

RUST_OVERLAY = "overlay-rust"  # the one server that a comparison may lack
_CLIENT_LIMIT = 0.8  # Past this share of a core, the client may be what was measured.
CONSOLE = Console(markup=False, highlight=False, emoji=False, width=170)


def token_rates(row: dict[str, Any]) -> list[float]:
    return [run["tokens"] / run["seconds"] for run in row["runs"]]


def median_of(row: dict[str, Any], key: str) -> float:
    return statistics.median(run[key] for run in row["runs"])


def print_report(results: dict[str, Any]) -> None:
    on_host = results["device"] == "host"
    servers = results["servers"]
    table, notes = (_host_table if on_host else _gpu_table)(servers)
    for workload, row in servers["overlay"]["workloads"].items():
        steps = row.get("steps", {})
        if missed := [f"{n} for {why}" for why, n in steps.items() if why != "graph"]:
            notes.append(f"{workload}: steps on vLLM's own path: {', '.join(missed)}.")
    if servers.get(RUST_OVERLAY, {}).get("front_end") == "Python":
        notes.append(
            f"vLLM chose its Python front end for tuned and {RUST_OVERLAY} too. Their "
            "logs say why."
        )
    for workload, seconds in results.get("grammar_wait", {}).items():
        stock, overlay = (statistics.mean(seconds[key]) for key in ("stock", "overlay"))
        notes.append(
            f"{workload}: a step waits {1000 * overlay:.2f} ms for grammar work, "
            f"{overlay / stock:.2f}x stock's {1000 * stock:.2f} ms."
        )
    CONSOLE.print(
        f"{results['model']} on {results['device']}, vLLM {results['versions']['vllm']}"
    )
    if table.rows:
        CONSOLE.print(table, *notes, sep="\n")
    for name, server in servers.items():
        if blocks := server.get("kv_blocks"):
            seconds = server["startup_seconds"]
            CONSOLE.print(
                f"{name} started in {seconds:.1f} s, with {blocks:,} KV blocks"
                + " and the Rust front end" * (server.get("front_end") == "Rust")
                + "."
            )


def rows_by_workload(servers: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each server's row, for the workloads that all the needed ones have run."""
    rows: dict[str, dict[str, Any]] = {}
    for name, server in servers.items():
        for workload, row in server["workloads"].items():
            rows.setdefault(workload, {})[name] = row
    needed = servers.keys() - {RUST_OVERLAY}
    return {workload: each for workload, each in rows.items() if each.keys() >= needed}


def graphed_share(row: dict[str, Any]) -> float | None:
    steps = row.get("steps")
    return steps.get("graph", 0) / sum(steps.values()) if steps else None


def _cell(value: float | None, layout: str, factor: float = 1) -> str:
    return "" if value is None else format(value * factor, layout)


def _table(*figures: str) -> Table:
    table = Table("workload", "server", box=box.SIMPLE_HEAD)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    """The median and range over repeats, each beside the one with the same requests."""
    ratios = [value / base for value, base in zip(values, baseline)]
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"


def _gpu_table(servers: dict[str, Any]) -> tuple[Table, list[str]]:
    table = _table(
        "tokens/s",
        "vs stock",
        "vs tuned",
        "first token, ms",
        "gap, ms",
        "p99 gap",
        "GPU busy",
        "GPU µs/token",
        "graphed",
    )
    notes = ["'vs tuned' is against the faster of stock and tuned in each workload."]
    for workload, rows in rows_by_workload(servers).items():
        rates = {name: token_rates(row) for name, row in rows.items()}
        best = max(rates["stock"], rates["tuned"], key=statistics.median)
        for name, row in rows.items():
            rate = statistics.median(rates[name])
            gpu_seconds = row.get("gpu_seconds_per_token")
            latencies = [
                f"{median_of(row, key):.1f}"
                for key in ("first_token_ms", "gap_ms", "gap_p99_ms")
            ]
            table.add_row(
                workload if name == "stock" else "",
                name,
                f"{rate:,.0f}",
                "" if name == "stock" else _ratio(rates[name], rates["stock"]),
                _ratio(rates[name], best) if "overlay" in name else "",
                *latencies,
                _cell(gpu_seconds, ".0%", rate),
                _cell(gpu_seconds, ".1f", 1e6),
                _cell(graphed_share(row), ".1%"),
            )
            if any(run["client_load"] > _CLIENT_LIMIT for run in row["runs"]):
                notes.append(f"{workload}, {name}: the client was near its limit.")
        table.add_section()
        if rate := rows["stock"].get("rate"):
            notes.append(f"{workload}: {rate:.3g} requests a second.")
    return table, notes


def _host_table(servers: dict[str, Any]) -> tuple[Table, list[str]]:
    table = _table(
        "steps/turn",
        "launches/step",
        "per mixed step",
        "waits/turn",
        "engine CPU µs/token",
        "vs stock",
        "front end µs/token",
        "vs stock",
        "graphed",
    )
    for workload, rows in rows_by_workload(servers).items():
        stock = rows["stock"]
        for name, row in rows.items():
            cells = []
            for runs, key in ("timings", "cpu_seconds"), ("runs", "front_end_seconds"):
                ours, theirs = (
                    [1e6 * t[key] / t["tokens"] for t in r.get(runs, ()) if t["tokens"]]
                    for r in (row, stock)
                )
                cells.append(f"{statistics.median(ours):.1f}" if ours else "")
                compares = ours and theirs and all(theirs) and row is not stock
                cells.append(_ratio(ours, theirs) if compares else "")
            counts = row["counts"]
            turns, steps = max(counts["turns"], 1), max(counts["steps"], 1)
            table.add_row(
                workload if name == "stock" else "",
                name,
                f"{counts['steps'] / turns:.1f}",
                f"{counts['launches'] / steps:.1f}",
                f"{counts['mixed_launches'] / max(counts['mixed_steps'], 1):.1f}",
                f"{counts['waits'] / turns:.1f}",
                *cells,
                _cell(graphed_share(row), ".1%"),
            )
    return table, [
        "Counts for a cut-down model on an emulated device. These are not speeds."
    ]
