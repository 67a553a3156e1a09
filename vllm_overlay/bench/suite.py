"""Runs the suite, whole or a part at a time, and keeps its results in one file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.bench.comparison import Comparison, contenders
from vllm_overlay.bench.deployments import DEPLOYMENTS, EXTRAS
from vllm_overlay.bench.server import Launcher
from vllm_overlay.bench.summary import draw_chart, print_summary
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.files import replace_files
from vllm_overlay.settings import read_settings

FORMAT = 1  # of suite.json; see docs/benchmark.md


def run_suite(
    folder: Path,
    only: str | None,
    flags: Sequence[str],
    repeats: int | None,
    logs: Path,
    deadline: Deadline,
) -> None:
    """A part is one server of one deployment. Those in `folder` are not run again."""
    servers = [setup.name for setup in contenders(read_settings().on_host)]
    parts = _choose_parts(only, servers)
    folder.mkdir(parents=True, exist_ok=True)
    suite = read_suite(path := folder / "suite.json")
    for name, server in parts:
        deployment = (DEPLOYMENTS | EXTRAS)[name]
        # A model's path keys vLLM's compile cache, so it stays the same between parts.
        model, own_flags = deployment.write(folder / "models")
        (logs / name).mkdir(parents=True, exist_ok=True)
        roles = deployment.roles()
        comparison = Comparison(
            Launcher(model, logs / name, deadline),
            [*own_flags, *flags],
            [*roles],
            repeats,
            lambda: write_suite(path, suite),
            rust="1",  # It serves all of these, though `auto` leaves it no images.
        )
        comparison.results["roles"] = {str(w): role for w, role in roles.items()}
        saved = suite["deployments"].setdefault(name, comparison.results)
        for key in "flags", "device", "versions":
            if saved[key] != comparison.results[key]:
                raise OverlayError(f"{path} is for other {key}. Name a new folder.")
        comparison.results = saved
        for setup in comparison.setups:
            is_needed = setup.name in ("stock", server)
            if is_needed and not comparison.has_finished(setup.name):
                comparison.run_alone(setup)
    print_summary(suite)
    draw_chart(suite, folder / "suite.svg")
    print(f"Saved {path} and suite.svg.")


def _choose_parts(only: str | None, servers: list[str]) -> list[tuple[str, str]]:
    parts, known = [], DEPLOYMENTS | EXTRAS
    for part in only.split(",") if only else DEPLOYMENTS:
        name, _, server = part.strip().partition("/")
        if name not in known or server not in ("", *servers):
            raise OverlayError(
                f"{part!r} is not a part. Write NAME or NAME/SERVER, where NAME is one "
                f"of {', '.join(known)}, and SERVER one of {', '.join(servers)}."
            )
        parts += [(name, each) for each in servers if server in ("", each)]
    return parts


def write_suite(path: Path, suite: dict[str, Any]) -> None:
    replace_files(path.parent, [(path, json.dumps(suite, indent=1).encode())])


def read_suite(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": FORMAT, "deployments": {}}
    try:
        suite = json.loads(path.read_bytes())
    except ValueError as error:
        raise OverlayError(f"{path} is not JSON: {error}") from error
    if not isinstance(suite, dict) or suite.keys() != {"format", "deployments"}:
        raise OverlayError(f"{path} does not hold a suite. Name a new folder.")
    if suite["format"] != FORMAT:
        raise OverlayError(f"{path} is from a newer vllm-overlay. Upgrade to read it.")
    return suite
