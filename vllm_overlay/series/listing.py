"""Rewrites the `series` file, and keeps what people wrote in it."""

import re

from vllm_overlay.series.patches import entry_of


def relist(text: str, names: list[str]) -> str:
    """`text` listing `names`. A comment goes with the patch below or beside it.

    The file's heading stays on top, and the comments of a patch that has gone stay
    where it was.
    """
    lines = text.splitlines()
    first = next((i for i, line in enumerate(lines) if entry_of(line)), len(lines))
    breaks = [i + 1 for i in range(first) if not lines[i].strip()]
    heading_end = breaks[-1] if breaks and first < len(lines) else first

    blocks: dict[str, list[str]] = {}
    comments: list[str] = []
    for line in lines[heading_end:]:
        if not (old := entry_of(line)):
            comments.append(line)
            continue
        same = (n for n in names if n not in blocks and _title(n) == _title(old))
        if new := next(same, None):
            blocks[new], comments = [*comments, line.replace(old, new, 1)], []
        elif "#" in line:
            comments.append(f"# {line}")
    body = [line for name in names for line in blocks.get(name, [name])]
    return "".join(f"{line}\n" for line in lines[:heading_end] + body + comments)


def _title(name: str) -> str:
    """What is left of a patch's name when it is numbered anew."""
    return re.sub(r"^\d+-", "", name)
