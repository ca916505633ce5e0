"""The kernel keeps a trial from changing existing files, whoever writes them and wherever they lie."""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from hyperacc.cli import main
from hyperacc.tools.harness import sandbox
from hyperacc.tools.harness.protocol import Spec
from hyperacc.tools.harness.trial import Trial, recording_variables
from tests.helpers import run, slow
from tests.tuning.hosts import refuse_namespaces, sandbox_or_skip

#: Gives the test mounts of its own, among them /dev/shm and a single file, as a container has.
MOUNTS = """
mkdir -p 'a:b, c/disk' bound source plain/deep linked
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o nosuid,nodev tmpfs 'a:b, c/disk'
mkdir 'a:b, c/disk/inner'
mount -t tmpfs tmpfs 'a:b, c/disk/inner'
mount --bind source bound
touch mounted source/single
mount --bind source/single mounted
ln -s linked link
"""
FILES = [
    "beside-mounts",
    "plain/deep/file",
    "a:b, c/file",
    "a:b, c/disk/file",
    "a:b, c/disk/inner/file",
    "bound/file",
    "mounted",
    "link/file",
    "/dev/shm/file",
]
#: Runs a shell script in the best sandbox, twice if it is given files, and shows what they hold afterwards.
DRIVER = """
import json, os, subprocess, sys
from hyperacc.tools.harness import sandbox

script, *files = sys.argv[1:]
with sandbox.best() as chosen:
    printed = []
    for name in "12" if files else "1":
        (scratch := chosen.folder / name).mkdir()
        command = ["sh", "-c", script, "sh", *files]
        process = chosen.start(command, os.environ, scratch, stdout=subprocess.PIPE)
        printed.append(process.communicate()[0].decode().split())
        chosen.discard(scratch)
    assert not list(chosen.folder.glob("layers-[12]"))
assert not chosen.folder.exists()
after = [open(file).read() for file in files]
print(json.dumps([chosen.name, printed, after, os.listdir("/dev/shm"), os.path.exists("new")]))
"""
AS_USER = "unshare --map-user=1234 --map-group=1234"
WRITE = """
id -u
for file; do cat "$file"; echo changed > "$file" && cat "$file"; done
for file; do
  echo more >> "$file"; truncate -s 0 "$file"; ln "$file" "$TMPDIR/link"; echo changed > "$TMPDIR/link"
  echo other > "$TMPDIR/other"; mv "$TMPDIR/other" "$file"; mv "$file" new; rm -f "$file" "$TMPDIR/link"
done
rm -r plain/deep && mkdir plain/deep && echo remade
echo > /dev/null && echo device
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def overlay(tmp_path_factory):
    return sandbox_or_skip(sandbox.Overlay, tmp_path_factory.mktemp("w"))


@pytest.fixture
def landlock(tmp_path_factory, monkeypatch):
    """The host then offers nothing better."""
    refuse_namespaces(tmp_path_factory.mktemp("bin"), monkeypatch)
    return sandbox_or_skip(sandbox.Landlock, tmp_path_factory.mktemp("w"))


def among_mounts(script, files, prefix="", before=""):
    """Fills the files, and runs the script on them in a sandbox, in a mount namespace of the test's own."""
    fill = 'for file; do echo kept > "$file"; done'
    shell = f'set -e\n{MOUNTS}\n{fill}\n{before}\nexec {prefix} "$PYTHON" -c "$DRIVER" "$SCRIPT" "$@"'
    variables = {"PYTHON": sys.executable, "DRIVER": DRIVER, "SCRIPT": script}
    unshare = shutil.which("unshare", path=os.defpath)
    shell = shell.replace("exec unshare", f"exec {unshare}")
    done = run(unshare, "-rm" if os.geteuid() else "-m", "sh", "-c", shell, "sh", *files, env=variables)
    return json.loads(done.stdout)


def result_of(chosen, *command):
    folder = chosen.folder / str(len(os.listdir(chosen.folder)))
    with contextlib.closing(Trial(list(command), recording_variables(), {}, Spec(), folder, chosen)) as trial:
        trial.advance(1)
    return trial.result


@pytest.mark.parametrize(("prefix", "user"), [("", "0"), (AS_USER, "1234")], ids=["root", "user"])
def test_each_trial_sees_its_own_writes_on_every_mount_and_nobody_else_does(prefix, user, overlay):
    name, printed, after, shared, made = among_mounts(WRITE, FILES, prefix)
    assert (name, after, shared, made) == ("overlay", ["kept\n"] * len(FILES), ["file"], False)
    assert printed == 2 * [[user, *["kept", "changed"] * len(FILES), "remade", "device"]]


@pytest.mark.parametrize(("prefix", "user"), [("", "0"), (AS_USER, "1234")], ids=["root", "user"])
def test_landlock_refuses_every_write_on_every_mount(prefix, user, overlay, landlock):
    name, printed, after, shared, made = among_mounts(WRITE, FILES, prefix)
    assert (name, after, shared, made) == ("landlock", ["kept\n"] * len(FILES), ["file"], False)
    assert printed == 2 * [[user, *["kept"] * len(FILES), "device"]]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to others")
def test_a_user_can_write_in_a_group_folder_and_no_more_than_outside(overlay):
    before = """
        mkdir -p team/theirs/mine team/closed; echo kept > team/theirs/log; chown -R 77:77 team
        chown 0:0 team/theirs/mine; chmod 777 team/theirs; chmod 666 team/theirs/log
    """
    script = "for f in theirs/log theirs/new theirs/mine/new closed/new; do echo > team/$f && echo $f; done"
    _, printed, *_ = among_mounts(script, [], AS_USER, before)
    assert printed[0] == ["theirs/log", "theirs/new", "theirs/mine/new"]
    assert [path.read_text() for path in Path("team").rglob("*") if path.is_file()] == ["kept\n"]


@pytest.mark.slow
def test_what_is_too_much_to_copy_beside_a_mount_is_read_only(overlay):
    before = """
        truncate -s 65M large; mkdir -p many/disk many/named many/other; mount -t tmpfs tmpfs many/disk
        (cd many; touch $(seq 101)); export OUT=$PWD/many/named
    """
    script = (
        "for f in large many/1 many/other/new many/named/new many/disk/new; do echo > $f && echo $f; done"
    )
    _, printed, *_ = among_mounts(f"stat -c %s large; {script}", [], AS_USER, before)
    assert printed[0] == [str(65 << 20), "many/named/new", "many/disk/new"]
    assert Path("large").stat().st_size == 65 << 20 and not os.listdir("many/named")


def test_checkpoints_go_to_a_disk_and_shared_memory_does_not(overlay):
    if not sandbox._is_on_disk(Path("/var/tmp")):
        pytest.skip("this host has no local disk")
    before = 'mount -t tmpfs -o size=1m tmpfs "$TMPDIR"; mount -o remount,size=2m /dev/shm'
    script = (
        "for file in plain/new /dev/shm/new; do head -c 3M /dev/zero > $file && echo $file; done; df -k plain"
    )
    _, printed, *_ = among_mounts(script, [], before=before)
    assert printed[0][:2] == ["plain/new", "Filesystem"]
    assert int(printed[0][-5]) == shutil.disk_usage("/var/tmp").total >> 10


def test_without_a_disk_the_overlay_takes_a_bounded_share_of_memory(overlay, monkeypatch):
    monkeypatch.setattr(sandbox, "_is_on_disk", lambda _: False)
    monkeypatch.setattr("hyperacc.hardware.limits.memory", lambda: (1 << 30, 1 << 30))
    code = "open('small', 'w').write('x'); import os; os.posix_fallocate(os.open('large', 66), 0, 129 << 20)"
    with sandbox.best() as chosen:
        assert "No space left" in result_of(chosen, sys.executable, "-c", code).cause
    assert os.listdir() == []


def test_a_trial_reaches_a_local_server_and_inherits_no_descriptor(overlay):
    with socket.socket(socket.AF_UNIX) as server, open("log", "w") as log:
        server.bind(address := os.path.join(tempfile.gettempdir(), "s"))
        server.listen()
        os.set_inheritable(log.fileno(), True)
        code = f"import os, socket; socket.socket(socket.AF_UNIX).connect({address!r})"
        code += f"; os.write({log.fileno()}, b'x')"
        assert "Bad file descriptor" in result_of(overlay, sys.executable, "-c", code).cause


@pytest.mark.parametrize(
    "code",
    [
        "open('out/model.pt', 'w')",
        "import os; os.truncate('out/model.pt', 0)",
        "import os; os.open('out/model.pt', os.O_RDONLY | os.O_TRUNC)",
        "import subprocess; subprocess.run('echo > out/model.pt', shell=True, check=True)",
        slow("import torch; torch.save(1, 'out/model.pt')"),
    ],
)
def test_under_landlock_a_write_ends_verify_with_the_files_name(code, landlock, capsys):
    Path("out").mkdir()
    Path("out/model.pt").write_text("kept")
    assert main(["verify", "--", sys.executable, "-c", code]) == 2
    *_, message = capsys.readouterr().err.partition("Its output ends with")[0].splitlines()
    assert "out/model.pt" in message and "--allow-writes" in message
    assert Path("out/model.pt").read_text() == "kept"


def test_under_landlock_a_trial_has_temporary_files_and_shared_memory(overlay, landlock, temporary):
    (temporary / "staged").write_text("data")
    script = (
        'mktemp > /dev/null && "$PYTHON" -c "import multiprocessing as m; m.Lock()" && cat $TMPDIR/staged'
    )
    _, printed, *_ = among_mounts(script, [], before="touch /dev/shm/torch_1_2_3")
    assert printed == [["data"]] and os.listdir(temporary) == ["staged"]


@pytest.mark.parametrize(("command", "status"), [("verify", 2), ("tune", 1)])
def test_a_host_with_neither_needs_allow_writes(command, status, landlock, monkeypatch, capsys):
    monkeypatch.setattr("landlock.landlock_abi_version", lambda: 2)
    job = "--", sys.executable, "-c", "open('written', 'w')"
    assert main([command, *job]) == status
    message = capsys.readouterr().err
    assert all(part in message for part in ("Operation not permitted", "truncated", "--allow-writes"))
    assert os.listdir() == []
    main([command, "--allow-writes", *job])
    assert os.listdir() == ["written"] and "can change any file" in capsys.readouterr().err


def test_allow_writes_keeps_an_overlay_and_the_output_says_what_is_not_covered(overlay, capsys):
    main(["verify", "--allow-writes", "--", sys.executable, "-c", "open('written', 'w')"])
    message = capsys.readouterr().err
    assert os.listdir() == [] and "no step" in message
    assert "Uploads and remote databases are not covered" in message


@pytest.mark.slow
def test_trials_share_new_verdicts_and_read_the_old_ones(overlay):
    import torch

    from hyperacc.guard.cache import Cache

    Cache(Path("cache")).put("old", 0, torch.device("cpu"), False)
    code = """if True:
        import pathlib, torch
        from hyperacc.guard.cache import Cache
        cache, cpu = Cache(pathlib.Path("cache")), torch.device("cpu")
        print(cache.get("old", 0, cpu), cache.put("new", 0, cpu, True), cache.get("new", 0, cpu))
    """
    assert result_of(overlay, sys.executable, "-c", code).output.endswith("False True True")
    assert len(os.listdir("cache")) == len(os.listdir(overlay.folder / "caches/verdicts")) == 1
