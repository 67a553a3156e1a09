"""`patches/` reads the same however it was saved, and any damage to it is named."""

import shutil

import pytest

from tests.series.conftest import (
    BASE_FILES,
    NEW_COMMITS,
    after,
    cli,
    read_files,
    sources,
    write_files,
)
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.patches import MANIFEST_NAME, read_series

FIRST, SECOND, THIRD = (f"000{n}-Change-it.patch" for n in (1, 2, 3))


def test_files_as_people_save_them_read_the_same(site, run, new, tmp_path):
    saved = shutil.copytree(new, tmp_path / "saved")
    names = (saved / "series").read_text().split()
    (saved / "series").write_text(
        "# Ours\n\n" + "".join(f" {n}  # why\n" for n in names)
    )
    for path in saved.iterdir():
        path.write_bytes(
            b"\xef\xbb\xbf" + path.read_bytes()[:-1].replace(b"\n", b"\r\n")
        )
    assert run("apply", patches=saved) == 0
    assert sources(site) == after(NEW_COMMITS)


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "cause"),
    [
        (FIRST, "+a3 = 33", "+a3 = 34", "does not give the vllm/a.py"),
        (FIRST, "@@ -1,7 +1,7", "@@ -2,7 +2,7", "does not give the vllm/a.py"),
        (FIRST, "+a3 = 33\n", "", "is damaged"),
        (FIRST, "Upstream-Status", "Status", "no `Upstream-Status:` trailer"),
        (FIRST, "vllm/a.py", "vllm/../../a.py", "outside vLLM's tree"),
        (FIRST, "vllm/a.py", "../a.py", "outside vLLM's tree"),
        (FIRST, "vllm/a.py", "/a.py", "outside vLLM's tree"),
        (FIRST, "b/vllm/a.py", "b/vllm/z.py", "not a text change to one file"),
        (SECOND, "new file mode 100644", "new file mode 120000", "not a text change"),
        ("series", FIRST, f"../patches/{FIRST}", "outside its folder"),
        ("series", SECOND, "\0" + SECOND, "series, line 2"),
        ("series", SECOND, "typo.patch", "'typo.patch', but there is no such file"),
        ("series", SECOND, f"# {SECOND}", f"builds on what {SECOND} does"),
        ("series", "000", "# 000", "has no patch"),
        ("pin.toml", '"1.0"', "1.0", "version is 1.0, not one word in quotes"),
        ("pin.toml", '"1.0"', '"v1.0"', "'v1.0' is not a version"),
        ("pin.toml", "tag", "tga", "it sets version, tga, sdist_sha256"),
        (MANIFEST_NAME, "[", "", "manifest.json is damaged"),
    ],
)
def test_a_hand_edit_is_refused_by_name(
    refused, patches, name, old_text, new_text, cause
):
    path = patches / name
    path.write_text(path.read_text().replace(old_text, new_text))
    assert cause in refused()


@pytest.mark.parametrize("name", [FIRST, SECOND, THIRD])
def test_a_patch_cut_short_anywhere_is_refused(patches, name):
    whole = (patches / name).read_bytes()
    paths = read_series(patches).changes
    bases = {x: BASE_FILES[x].encode() if x in BASE_FILES else None for x in paths}
    ends = [
        i for i in range(len(whole) - 1) if b"\n" in whole[i - 1 : i + 1] or i % 5 == 0
    ]
    for end in ends:
        (patches / name).write_bytes(whole[:end])
        try:
            files = read_series(patches).applied_to(bases)
        except OverlayError as error:
            assert name in str(error)  # noqa: PT017
        else:  # Only git's note that the last line has no newline may be cut.
            assert whole[:end].splitlines()[-1].startswith(b"\\ No"), whole[:end]
            assert files["vllm/b.py"].decode() == after(NEW_COMMITS)["vllm/b.py"]


def test_checkout_refuses_a_patch_that_lost_a_hunk(patches, archive, tmp_path, capsys):
    text = (patches / FIRST).read_text()
    write_files(patches, {FIRST: text[: text.rindex("\n@@") + 1]})
    assert cli("checkout", tmp_path / "x", "--from", archive, "--patches", patches) == 2
    assert f"{FIRST} does not give" in capsys.readouterr().err


def test_a_series_with_a_gap_does_not_spoil_the_record(site, run, refused, patches):
    run("apply")
    write_files(patches, {"series": f"{FIRST}\n{THIRD}\n", MANIFEST_NAME: None})
    assert "Is a patch missing from `series`?" in refused()
    assert run("revert", patches=patches) == 0
    assert read_files(site) == BASE_FILES
