import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.series.conftest import (
    BASE_FILES,
    NEW_COMMITS,
    OLD_COMMITS,
    after,
    cli,
    read_files,
    write_files,
)
from vllm_overlay.series.record import RECORD_NAME

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(site, new):
    return lambda *args, patches=new: cli(*args, "--target", site, "--patches", patches)


@pytest.fixture
def state(run, capsys):
    def read():
        capsys.readouterr()
        code = run("status", "--json")
        found = json.loads(capsys.readouterr().out)["state"]
        assert (code == 0) == (found == "applied")
        return found

    return read


def sources(site):
    return {
        name: text for name, text in read_files(site).items() if name != RECORD_NAME
    }


def test_apply_and_revert(site, run, state):
    (site / "vllm/a.py").chmod(0o755)
    assert state() == "clean"
    assert run("apply") == 0
    assert (sources(site), state()) == (after(NEW_COMMITS), "applied")
    assert (site / "vllm/a.py").stat().st_mode & 0o777 == 0o755
    assert run("revert") == 0
    assert (read_files(site), state()) == (BASE_FILES, "clean")


def test_applying_twice_touches_no_file(site, run):
    run("apply")
    inodes = {path: path.stat().st_ino for path in site.rglob("*")}
    assert run("apply") == 0
    assert {path: path.stat().st_ino for path in site.rglob("*")} == inodes


def test_a_newer_series_replaces_an_older_one(site, run, state, old):
    run("apply", patches=old)
    assert (sources(site), state()) == (after(OLD_COMMITS), "outdated")
    assert run("apply") == 0
    assert sources(site) == after(NEW_COMMITS)


def test_a_format_1_record_is_enough_to_revert(site, run):
    write_files(site, {"vllm/sub/c.py": "c = 2\n", "vllm/old.py": "old\n"})
    files = {
        "vllm/sub/c.py": {
            "base": "c = 1\n",
            "patched": ["5a425d62dea6fabb9ba9171bffee0b36d8e42c3a"],
        },
        "vllm/old.py": {
            "base": None,
            "patched": ["3367afdbbf91e638efe983616377c60477cc6612"],
        },
    }
    (site / RECORD_NAME).write_text(
        json.dumps({"format": 1, "vllm": "1.0", "files": files})
    )
    assert run("revert") == 0
    assert read_files(site) == BASE_FILES


def test_revert_needs_no_record(site, run):
    run("apply")
    (site / RECORD_NAME).unlink()
    assert run("revert") == 0
    assert read_files(site) == BASE_FILES


def test_vllm_reinstalled_over_a_patched_one(site, run, old):
    run("apply", patches=old)
    write_files(site, BASE_FILES)
    assert run("apply") == 0
    assert sources(site) == after(NEW_COMMITS)


def test_a_local_version_suffix_is_fine(site, run):
    write_files(site, {"vllm/_version.py": "__version__ = version = '1.0+cu129'\n"})
    assert run("apply") == 0


def test_a_hard_linked_cache_and_old_bytecode_are_left_behind(site, run, tmp_path):
    os.link(site / "vllm/a.py", tmp_path / "cached.py")
    write_files(site, {"vllm/__pycache__/a.cpython-311.pyc": "stale"})
    run("apply")
    assert (tmp_path / "cached.py").read_text() == BASE_FILES["vllm/a.py"]
    assert sources(site) == after(NEW_COMMITS)


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"vllm/b.py": "mine\n"}, "patched form: vllm/b.py"),
        ({"vllm/b.py": None}, "patched form: vllm/b.py"),
        ({"vllm/_version.py": "__version__ = '2.0'\n"}, "pip install vllm==1.0"),
        ({"vllm/__init__.py": None}, "holds no vllm/ package"),
        ({RECORD_NAME: "{"}, "is damaged"),
        ({RECORD_NAME: '{"format": 2}'}, "Upgrade vllm-overlay"),
        (
            {RECORD_NAME: '{"format": 1, "vllm": "1.0", "files": {"vllm/../x": 0}}'},
            "outside",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(
    site, run, capsys, command, damage, message
):
    write_files(site, damage)
    before = read_files(site)
    assert run(command) == 2
    assert message in capsys.readouterr().err
    assert read_files(site) == before


def test_status_names_the_modified_files(site, run, capsys):
    run("apply")
    write_files(site, {"vllm/new.py": "mine\n"})
    capsys.readouterr()
    assert run("status") == 1
    heading, *names = capsys.readouterr().out.splitlines()
    assert (heading.split(":")[0], names) == ("modified", ["  vllm/new.py"])


def in_child(work):
    """The exit code of `work`, run in a fork."""
    if (pid := os.fork()) == 0:
        code = 99
        try:
            code = work()
        finally:
            os._exit(code)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fail_at(nth, fail):
    """Call `fail` before the nth change to the file system. For a fork only."""
    count = itertools.count()

    def hook(event, args):
        opens_to_write = event == "open" and "w" in str(args[1])
        if (opens_to_write or event in ("os.rename", "os.remove")) and next(
            count
        ) == nth:
            fail(event)

    sys.addaudithook(hook)


@pytest.mark.parametrize("recovery", ["apply", "revert"])
@pytest.mark.parametrize("killed", ["apply", "revert"])
def test_a_kill_at_any_moment_is_mended_by_the_next_run(
    site, run, old, killed, recovery
):
    for nth in itertools.count():
        run("apply", patches=old)

        def die(nth=nth):
            fail_at(nth, lambda event: os._exit(9))
            return run(killed)

        code = in_child(die)()
        assert run(recovery) == 0
        assert sources(site) == after(NEW_COMMITS if recovery == "apply" else [])
        if code == 0:
            break
        assert code == 9
    assert nth > 8


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_changes_nothing(site, run, old, code):
    run("apply", patches=old)
    before = read_files(site)

    def refuse(event):
        if event == "open":
            raise OSError(code, os.strerror(code))

    for nth in itertools.count():
        if in_child(lambda nth=nth: fail_at(nth, refuse) or run("apply"))() == 0:
            break
        assert read_files(site) == before
    assert nth > 5


def test_runs_at_once_take_turns(site, run, old, new):
    def churn(patches):
        return lambda: max(
            run(c, patches=patches) for c in ["apply", "revert", "apply"] * 5
        )

    children = [in_child(churn(patches)) for patches in (old, new, old, new)]
    assert [wait() for wait in children] == [0] * 4
    assert sources(site) in (after(OLD_COMMITS), after(NEW_COMMITS))


def test_files_as_people_save_them_read_the_same(site, run, new, tmp_path):
    saved = shutil.copytree(new, tmp_path / "saved")
    names = (saved / "series").read_text().split()
    (saved / "series").write_text(
        "# Ours\n\n" + "".join(f" {n}  # why\n" for n in names)
    )
    for path in saved.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert run("apply", patches=saved) == 0
    assert sources(site) == after(NEW_COMMITS)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("+a3 = 33", "+a3 = 34", "does not give the vllm/a.py"),
        ("@@ -1,7 +1,7", "@@ -2,7 +2,7", "does not give the vllm/a.py"),
        ("+a3 = 33\n", "", "is damaged"),
        ("Upstream-Status", "Status", "no `Upstream-Status:` trailer"),
    ],
)
def test_a_hand_edited_patch_is_refused(
    site, run, new, tmp_path, capsys, old_text, new_text, message
):
    edited = shutil.copytree(new, tmp_path / "edited")
    (patch,) = edited.glob("0001*")
    patch.write_text(patch.read_text().replace(old_text, new_text))
    assert run("apply", patches=edited) == 2
    assert message in capsys.readouterr().err
    assert read_files(site) == BASE_FILES


def test_the_wheel_patches_real_vllm_with_no_git_and_no_torch(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    from vllm_overlay.series.patches import bundled_directory, read_series
    from vllm_overlay.series.target import find_target

    (wheel,) = WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    installed = find_target(None, "")
    names = [
        "vllm/__init__.py",
        "vllm/_version.py",
        *read_series(bundled_directory()).changes,
    ]
    write_files(site, {name: installed.read(name).decode() for name in names})
    write_files(site, {"torch.py": "raise SystemExit('torch was imported')"})

    def overlay(*args):
        command = [sys.executable, "-m", "vllm_overlay", *args]
        result = subprocess.run(
            command, cwd=site, env={"PATH": ""}, capture_output=True, text=True
        )
        assert str(site) in result.stdout, result.stderr
        return result.returncode

    assert [overlay(c) for c in ("revert", "status", "apply", "status")] == [0, 1, 0, 0]
    assert read_files(site / "vllm_overlay/patches") == read_files(ROOT / "patches")
