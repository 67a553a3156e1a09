"""A file that has lost a patch turns the overlay off. An edited one does not."""

import ast
import itertools
import json
import sys

import pytest

from tests.series.conftest import cli, write_files
from vllm_overlay.series.patches import bundled_directory, read_series
from vllm_overlay.series.presence import lacks_a_patch
from vllm_overlay.series.record import RECORD_NAME
from vllm_overlay.series.target import find_target, why_unpatched

SERIES = read_series(bundled_directory())
INSTALLED = find_target(None, "")
OUTPUTS = "vllm/outputs.py"


def versions(name):
    """The real file, from vLLM's own to the fully patched one."""
    found = [INSTALLED.read(name)]
    for change in reversed(SERIES.changes[name]):
        found.insert(0, change.apply(found[0], reverse=True))
    return [content and content.decode() for content in found]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The vLLM that this Python would import: the real patched files, and no record."""
    names = ["vllm/__init__.py", "vllm/_version.py", *SERIES.changes]
    write_files(tmp_path, {name: INSTALLED.read(name).decode() for name in names})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    assert why_unpatched() is None
    return tmp_path


def test_the_loss_of_any_real_patch_from_any_file_is_found():
    for name, changes in SERIES.changes.items():
        for change, (old, new) in zip(changes, itertools.pairwise(versions(name))):
            edited = f"{old or ''}# Mine\nmine = 1\n".encode()
            if not lacks_a_patch(edited, changes):  # Then it changes only comments.
                old, new = (ast.dump(ast.parse(text)) for text in (old, new))
                assert old == new, (change.patch_name, name)


@pytest.mark.parametrize(
    "lose",
    [
        lambda stock: stock + "# Mine\n",
        lambda stock: stock,
        lambda _: "",
        lambda _: None,
    ],
    ids=["stock and a comment", "stock", "emptied", "deleted"],
)
def test_a_lost_patch_turns_the_overlay_off_and_names_the_file(site, capsys, lose):
    write_files(site, {OUTPUTS: lose(versions(OUTPUTS)[0])})
    assert f"missing from {OUTPUTS}." in why_unpatched()
    assert cli("status", "--json") == 1
    assert json.loads(capsys.readouterr().out)["lacking_patches"] == [OUTPUTS]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"import mine\n{text}mine.run()\n",
        lambda text: text.replace("\n", "  # mine\r\n\r\n"),
    ],
)
def test_edits_on_top_of_every_file_are_allowed(site, edit):
    write_files(site, {name: edit(versions(name)[-1]) for name in SERIES.changes})
    assert why_unpatched() is None


def test_an_edit_to_a_patchs_own_line_is_allowed(new):
    changes = read_series(new).changes["vllm/a.py"]
    stock = "".join(f"a{i} = {i}\n" for i in range(30))
    patched = stock.replace("= 3\n", "= 33\n").replace("a25 = 25\n", "")
    for text, is_lacking in [
        (patched.replace("= 33", "= debug(33)"), False),
        (patched.replace("a3 = 33", "print()\na3 = 33\nprint()"), False),
        (patched.replace("= 33", "= 3"), True),
        (stock.replace("= 3\n", "= 33\n"), True),
    ]:
        assert lacks_a_patch(text.encode(), changes) == is_lacking, text


def test_an_edit_on_top_of_an_older_series_is_not_enough(site):
    assert cli("apply") == 0
    write_files(site, {OUTPUTS: versions(OUTPUTS)[-1] + "# Mine\n"})
    assert why_unpatched() is None
    record = json.loads((site / RECORD_NAME).read_text())
    record["files"][OUTPUTS]["patched"] = ["1" * 40]
    write_files(site, {RECORD_NAME: json.dumps(record)})
    assert OUTPUTS in why_unpatched()


def test_a_file_that_cannot_be_read_is_a_reason_and_no_crash(site):
    (site / RECORD_NAME).mkdir()
    assert RECORD_NAME in why_unpatched()
