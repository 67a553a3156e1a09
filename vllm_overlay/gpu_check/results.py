"""The check's results: the suite's file, with each deployment's verdicts added."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.bench.suite import FORMAT, read_suite, write_suite
from vllm_overlay.bench.summary import draw_chart, print_summary
from vllm_overlay.errors import OverlayError

PASSED, MEASURED = "passed", "measured"  # The second says nothing of the targets.


class Results:
    """Adds to the folder's suite.json. What it would replace is first copied aside."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "suite.json"
        self.suite = read_suite(self._path)
        self._earlier = set(self.suite["deployments"])

    def add(self, name: str, results: dict[str, Any]) -> None:
        if name in self._earlier:
            copy = self._path.with_stem(f"suite-before-{time.time():.0f}")
            print(f"The earlier results are kept in {shutil.copy(self._path, copy)}.")
            self._earlier.clear()
        self.suite["deployments"][name] = results
        self.save()

    def save(self) -> None:
        write_suite(self._path, self.suite)


def sum_up(suite: dict[str, Any], names: Sequence[str], folder: Path) -> bool:
    """Prints all figures, then the verdicts of these deployments. True if all pass."""
    print_summary(suite)
    passed = True
    for name in names:
        results = suite["deployments"][name]
        for check, verdict in results.get("checks", {}).items():
            print(f"{name} on {results['device']}, {check}: {verdict}")
            passed &= verdict in (PASSED, MEASURED)
    draw_chart(suite, folder / "suite.svg")
    return passed


def report(paths: Sequence[Path], folder: Path) -> bool:
    if not paths:
        raise OverlayError("`report` needs one or more suite.json files.")
    deployments = {}
    for path in paths:
        if not path.is_file():
            raise OverlayError(f"{path} is not a file.")
        deployments.update(read_suite(path)["deployments"])
    folder.mkdir(parents=True, exist_ok=True)
    suite = {"format": FORMAT, "deployments": deployments}
    return sum_up(suite, [*deployments], folder)
