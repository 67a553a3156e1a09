"""Tells a patched file that was edited from one that has lost a patch.

A hash cannot tell, so this looks for the lines that each patch leaves. Comments, blank
lines and indentation are ignored, and so is an edit to the patch's own lines.
"""

import difflib
import itertools
from collections.abc import Iterable, Iterator

from unidiff.patch import Hunk

from vllm_overlay.series.change import ABSENT, Change

# Neighbouring lines. Unlike one line, such as `return`, a pair seldom occurs twice.
Pairs = set[tuple[str, str]]


def lacks_a_patch(content: bytes | None, changes: list[Change]) -> bool:
    if content is None or changes[-1].after == ABSENT:
        return (content is None) != (changes[-1].after == ABSENT)
    lines = _code(content.decode("utf-8-sig", "replace").split("\n"))
    found = _pairs(["", *lines, ""])
    # From the last patch back, since a later one may rewrite what an earlier one left.
    taken: Pairs = set()
    given: Pairs = set()
    for change in reversed(changes):
        edits = [edit for hunk in change.diff for edit in _edits(hunk)]
        lasting = [(old - given, new - taken) for old, new in edits]
        if any(_is_undone(old, new, found) for old, new in lasting):
            return True
        made = set().union(*(new for _, new in lasting))
        if made and not made & found and not _has_a_trace(change, lines):
            return True
        taken.update(*(old for old, _ in edits))
        given.update(*(new for _, new in edits))
    return False


def _code(lines: Iterable[str]) -> list[str]:
    return [code for line in lines if (code := line.partition("#")[0].strip())]


def _pairs(lines: list[str]) -> Pairs:
    return set(itertools.pairwise(lines))


def _edits(hunk: Hunk) -> Iterator[tuple[Pairs, Pairs]]:
    """For each run of changed lines, the pairs that it takes away and that it makes."""
    # An empty line stands for the start of the file, and for its end.
    start = [""] * (hunk.source_start <= 1)
    end = [""] * (sum(line.is_context for line in hunk[-3:]) < 3)
    old = start + _code(line.value for line in hunk.source_lines()) + end
    new = start + _code(line.value for line in hunk.target_lines()) + end
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag != "equal":
            before = _pairs(old[max(i - 1, 0) : j + 1])
            after = _pairs(new[max(k - 1, 0) : m + 1])
            yield before - _pairs(new), after - _pairs(old)


def _is_undone(old: Pairs, new: Pairs, found: Pairs) -> bool:
    """Whether the file reads more like the code before an edit than after it."""
    if not (old and new):
        return False
    share_of_new = len(new & found) / len(new)
    return share_of_new < 0.5 and len(old & found) / len(old) > share_of_new


def _has_a_trace(change: Change, lines: list[str]) -> bool:
    """Whether the longest line that it adds is there, even if edited or moved."""
    old = {*_code(line.value for hunk in change.diff for line in hunk.source_lines())}
    new = _code(line.value for hunk in change.diff for line in hunk.target_lines())
    longest = max((line for line in new if line not in old), key=len, default="")
    return bool(difflib.get_close_matches(longest, {*lines} - old, 1, cutoff=0.8))
