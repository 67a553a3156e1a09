import errno
import itertools
import json
import os
import shutil
import sys

import pytest

from tests.series.conftest import (
    BASE_FILES,
    NEW_COMMITS,
    OLD_COMMITS,
    after,
    cli,
    commit,
    in_child,
    read_files,
    sources,
    write_files,
)
from vllm_overlay.series.record import RECORD_NAME


@pytest.fixture
def state(run, capsys):
    def read():
        capsys.readouterr()
        code = run("status", "--json")
        found = json.loads(capsys.readouterr().out)["state"]
        assert (code == 0) == (found == "applied")
        return found

    return read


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
    write_files(site, {"vllm/new.py": "new = 2\nmine = 1\n"})
    capsys.readouterr()
    assert run("status") == 1
    heading, *names = capsys.readouterr().out.splitlines()
    assert (heading.split(":")[0], names) == ("modified", ["  vllm/new.py"])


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


@pytest.fixture
def strict_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


def test_what_apply_writes_is_as_readable_as_vllm(
    site, run, patches, checkout_of_new, tmp_path, strict_umask
):
    checkout = shutil.copytree(checkout_of_new, tmp_path / "checkout")
    commit(checkout, {"vllm/added/folder/d.py": "d = 1\n"})
    assert cli("export", checkout, "--patches", patches) == 0
    (site / "vllm").chmod(0o755)
    (site / "vllm/__init__.py").chmod(0o644)
    expected = {RECORD_NAME: 0o644, "vllm/added/folder/d.py": 0o644}
    expected |= {"vllm/added": 0o755, "vllm/added/folder": 0o755}
    for _ in "the first time", "over a private record":
        assert run("apply", patches=patches) == 0
        assert {n: (site / n).stat().st_mode & 0o777 for n in expected} == expected
        (site / RECORD_NAME).chmod(0o600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_a_users_vllm_theirs(site, run):
    for path in site.rglob("*"):
        os.chown(path, 1234, 1234)
    assert run("apply") == 0
    assert {path.stat().st_uid for path in site.rglob("*")} == {1234}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"vllm/_version.py": "__version__ = '2.0'\n"}, "holds vLLM 2.0"),
        ({"vllm/__init__.py": None}, "holds no vllm/ package"),
        ({RECORD_NAME: "{"}, "is damaged"),
    ],
)
def test_status_prints_json_on_an_error_too(site, run, capsys, damage, cause):
    write_files(site, damage)
    assert run("status", "--json") == 2
    report = json.loads(capsys.readouterr().out)
    assert report["state"] == "error"
    assert cause in report["error"]
