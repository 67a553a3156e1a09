"""Rewrites the `series` file, and keeps what people wrote in it."""

import re
from collections.abc import Mapping

from vllm_overlay.series.patches import entry_of

_GROUP_HEADING = "# group: "


def relist(text: str, groups: Mapping[str, str | None]) -> str:
    """`text` listing the patches of `groups`, each under the heading of its group.

    A comment goes with the patch below or beside it. The file's heading stays on top,
    and the comments of a patch that has gone stay where it was.
    """
    lines = text.splitlines()
    first = next((i for i, line in enumerate(lines) if entry_of(line)), len(lines))
    breaks = [i + 1 for i in range(first) if not lines[i].strip()]
    breaks += [i for i in range(first) if lines[i].startswith(_GROUP_HEADING)][:1]
    heading_end = breaks[-1] if breaks and first < len(lines) else first

    blocks: dict[str, list[str]] = {}
    comments: list[str] = []
    for line in lines[heading_end:]:
        if line.startswith(_GROUP_HEADING):  # Written anew, with the gap above it.
            comments = comments[:-1] if comments[-1:] == [""] else comments
            continue
        if not (old := entry_of(line)):
            comments.append(line)
            continue
        same = (n for n in groups if n not in blocks and _title(n) == _title(old))
        if new := next(same, None):
            blocks[new], comments = [*comments, line.replace(old, new, 1)], []
        elif "#" in line:
            comments.append(f"# {line}")
    body: list[str] = []
    previous = None
    for name, group in groups.items():
        if group != previous:
            body += [""] * bool(body) + [f"{_GROUP_HEADING}{group or '(none)'}"]
        body += blocks.get(name, [name])
        previous = group
    return "".join(f"{line}\n" for line in lines[:heading_end] + body + comments)


def _title(name: str) -> str:
    """What is left of a patch's name when it is numbered anew."""
    return re.sub(r"^\d+-", "", name)
