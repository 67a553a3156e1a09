"""Patches are in named groups, and a checkout can take just some of them."""

import shutil

import pytest

from tests.series.conftest import (
    BASE_FILES,
    after,
    cli,
    commit,
    read_files,
    sources,
    write_files,
)
from vllm_overlay.series.listing import relist
from vllm_overlay.series.patches import read_series
from vllm_overlay.series.target import Target, files_lacking_patches, read_status

A = BASE_FILES["vllm/a.py"]
COMMITS = {
    "Fix": ("fixes", {"vllm/a.py": f"fix\n{A}", "tests/new/test_fix.py": "pass\n"}),
    "Seam": ("seams", {"vllm/a.py": f"fix\nseam\n{A}"}),
    "Apart": ("apart", {"vllm/a.py": f"fix\nseam\n{A}apart\n"}),
}


@pytest.fixture(scope="module")
def grouped(tmp_path_factory, archive, new):
    folder = tmp_path_factory.mktemp("grouped")
    patches, checkout = folder / "patches", folder / "checkout"
    write_files(patches, {"pin.toml": (new / "pin.toml").read_text(), "series": ""})
    assert cli("checkout", checkout, "--from", archive, "--patches", patches) == 0
    for subject, (group, files) in COMMITS.items():
        trailers = f"Patch-Group: {group}\nUpstream-Status: Pending"
        commit(checkout, files, f"{subject}\n\n{trailers}")
    assert cli("export", checkout, "--patches", patches) == 0
    return patches


@pytest.fixture
def patches(grouped, tmp_path):
    return shutil.copytree(grouped, tmp_path / "patches")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "checkout"


@pytest.fixture
def take(dest, archive, patches):
    flags = "--from", archive, "--patches", patches
    return lambda *groups: cli(
        "checkout", dest, *flags, *(f"--group={group}" for group in groups)
    )


def test_series_names_the_groups_and_a_round_trip_keeps_them(
    take, dest, patches, grouped
):
    assert (patches / "series").read_text() == (
        "# group: fixes\n0001-Fix.patch\n\n# group: seams\n0002-Seam.patch\n\n"
        "# group: apart\n0003-Apart.patch\n"
    )
    assert take() == 0
    assert cli("export", dest, "--patches", patches) == 0
    assert read_files(patches) == read_files(grouped)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"1-a": "x", "2-b": "y"}, "# group: x|# on a|1-a||# group: y|# on b|2-b"),
        ({"1-b": "x", "2-a": "x"}, "# group: x|# on b|1-b|# on a|2-a"),
        (
            {"1-a": "z", "2-b": None},
            "# group: z|# on a|1-a||# group: (none)|# on b|2-b",
        ),
    ],
)
def test_headings_follow_the_messages_and_comments_their_patch(groups, expected):
    text = "# top\n# group: x\n# on a\n1-a\n\n# group: y\n# on b\n2-b\n"
    assert relist(text, groups) == f"# top|{expected}|".replace("|", "\n")


def test_one_group_is_taken_exported_and_applied(take, dest, patches, site, run):
    assert take("apart") == 0
    one = dest.with_name("one")
    write_files(one, {"pin.toml": (patches / "pin.toml").read_text()})
    assert cli("export", dest, "--patches", one) == 0
    assert run("apply", patches=one) == 0
    assert sources(site) == BASE_FILES | {"vllm/a.py": f"{A}apart\n"}


def test_a_checkout_moves_between_groups_and_loses_nothing(
    take, dest, patches, grouped, capsys
):
    assert take() == 0
    assert take("seams", "fixes") == 0
    assert read_files(dest)["vllm/a.py"] == f"fix\nseam\n{A}"
    assert "No longer" not in capsys.readouterr().out
    assert cli("export", dest, "--patches", patches) == 2
    assert read_files(patches) == read_files(grouped)


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ("seams", "0002-Seam.patch does not apply. Add the groups that it builds on"),
        ("typo", "no group 'typo'. Its groups are: fixes, seams, apart."),
    ],
)
def test_a_group_that_cannot_be_taken_is_refused(take, dest, capsys, group, cause):
    assert take(group) == 2
    assert cause in capsys.readouterr().err
    assert not dest.exists()


def test_an_install_gets_and_needs_none_of_the_tests(site, run, patches):
    shutil.rmtree(site / "tests")
    assert run("apply", patches=patches) == run("status", patches=patches) == 0
    expected = after(files for _, files in COMMITS.values())
    assert sources(site) | {"tests/test_a.py": "pass\n"} == expected

    target, series = Target(site, "1.0"), read_series(patches)
    assert files_lacking_patches(target, series, read_status(target, series)) == []
    assert run("revert", patches=patches) == 0
    assert read_files(site) | {"tests/test_a.py": "pass\n"} == BASE_FILES
