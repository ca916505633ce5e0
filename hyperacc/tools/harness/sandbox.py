"""Has the kernel keep trials from changing existing files: with an overlay, or else with Landlock."""

import contextlib
import itertools
import json
import os
import re
import select
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hyperacc.hardware import limits
from hyperacc.tools.harness import overlay, processes
from hyperacc.tools.harness.overlay import SHARED_MEMORY
from hyperacc.tools.harness.protocol import CACHES_VARIABLE, FOLDER_VARIABLE, TrialError

Process = subprocess.Popen[bytes]

NOT_COVERED = "Uploads and remote databases are not covered."
#: File systems on a local disk, which can hold what is written into an overlay.
_DISKS = ("ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
#: Without one, a trial's writes may take this share of the available memory.
_MEMORY_SHARE = 0.125
_TEMPORARY = ("/var/tmp", "/tmp")
_SECONDS_TO_MOUNT = 60
#: An older Landlock cannot stop a file from being truncated.
_LEAST_LANDLOCK_ABI = 3
#: What torch, Python, NCCL, CUDA and OpenMP call their own shared memory.
_SEGMENT = re.compile(
    r"torch_\d+_\d+(_\d+)?$|sem\.|psm_[0-9a-f]+$|nccl-\w{6}$|cuda\.shm\.|__KMP_REGISTERED_LIB_"
)


class Unavailable(Exception):
    """This host does not offer that kind of sandbox."""


class Sandbox:
    """Starts trials, whose folders must lie in `folder`. This base class protects nothing."""

    name = "none"
    description = "Trials can change any file, because of --allow-writes."
    #: What a user can do about a write that was refused.
    advice = ""
    #: A trial can save its checkpoints where the job wants them, and the user's own stay as they are.
    can_save = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Shared by all trials, so that they compile once and the guard decides alike in each.
        self._caches = folder / "caches"

    def start(self, command: list[str], variables: Mapping[str, str], scratch: Path, **how: Any) -> Process:
        """`scratch` is the trial's own folder, and `how` is for `Popen`. Raises OSError."""
        return subprocess.Popen(command, env=variables, **how)

    def discard(self, scratch: Path) -> None:
        """Delete what a trial has written, once its processes have ended."""

    def _cache_variables(self) -> dict[str, str]:
        self._caches.mkdir(exist_ok=True)
        return {
            CACHES_VARIABLE: str(self._caches),
            "TORCHINDUCTOR_CACHE_DIR": str(self._caches / "inductor"),
            "TRITON_CACHE_DIR": str(self._caches / "triton"),
        }


class Overlay(Sandbox):
    name = "overlay"
    description = f"Trials write into an overlay that is thrown away. {NOT_COVERED}"
    advice = "A trial's overlay could not take that write. Give the job a new output folder of your own."
    can_save = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._unshare, self._mount = _program("unshare"), _program("mount")
        # A user namespace is the second choice, because it takes root's rights to other users' files.
        for self._as_user, self._in_memory in itertools.product(
            (False, True) if os.geteuid() == 0 else (True,), (False, True) if _is_on_disk(folder) else (True,)
        ):
            if not (reason := self._probe()):
                return
        raise Unavailable(reason)

    def _probe(self) -> str:
        """Overwrite a file from inside. Returns why that failed, or nothing."""
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        (file := self.folder / "probe").write_text("kept")
        command = ["/bin/sh", "-c", 'echo changed > "$0"', str(file)]
        marked = {FOLDER_VARIABLE: str(scratch)}  # so that it ends with the trials
        try:
            with self.start(command, marked, scratch, stderr=subprocess.PIPE) as process:
                _, complaint = process.communicate()
        except OSError as error:
            return str(error.strerror)
        if process.returncode or file.read_text() != "kept":
            return os.fsdecode(complaint).partition("\n")[0] or "an overlay does not work"
        return ""

    def _layers(self, scratch: Path) -> Path:
        return self.folder / f"layers-{scratch.name}"

    def start(self, command: list[str], variables: Mapping[str, str], scratch: Path, **how: Any) -> Process:
        (layers := self._layers(scratch)).mkdir()
        environment = {**variables, **self._cache_variables()}
        ids = [self._unshare, f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}", "--"]
        _, available = limits.memory()
        reader, writer = os.pipe()
        request = overlay.Request(
            command,
            layers=str(layers),
            memory_bytes=int(_MEMORY_SHARE * available) if self._in_memory else 0,
            shared=[str(scratch), str(self._caches)],
            trees=_real_paths([os.curdir, *_links(), *(word.rpartition("=")[2] for word in command[1:])]),
            folders=_real_paths([*_TEMPORARY, *filter(os.path.isabs, variables.values())]),
            mount=self._mount,
            errors=writer,
            as_user=ids if self._as_user else [],
        )
        (layers / "request").write_text(json.dumps(asdict(request)))
        unshare = [self._unshare, "--mount", "--propagation=private", *["--map-root-user"] * self._as_user]
        script = [sys.executable, "-I", "-S", overlay.__file__, str(layers / "request")]
        with open(reader, "rb") as errors:
            with open(writer, "wb"):
                process = subprocess.Popen([*unshare, *script], env=environment, pass_fds=[writer], **how)
            if select.select([errors], [], [], _SECONDS_TO_MOUNT)[0]:
                reason = errors.read()  # the pipe closes when the command starts
            else:
                process.kill()
                reason = b"a mounted file system does not answer"
        if reason:
            process.communicate()
            raise OSError(0, os.fsdecode(reason))
        return process

    def discard(self, scratch: Path) -> None:
        processes.remove(self._layers(scratch))


class Landlock(Sandbox):
    name = "landlock"
    description = f"Landlock lets trials write only to a scratch folder. {NOT_COVERED}"
    advice = (
        "This host allows no overlay, so a trial may write only below $TMPDIR, which is its scratch folder. "
        "Turn that output off or send it there, or pass --allow-writes to let trials change your files."
    )

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._users_shared_file = next(_files_in_shared_memory(), None)
        try:
            self._rules = _in_new_thread(self._make_rules)
            _in_new_thread(self._rules.apply)
        except (ImportError, OSError, ValueError) as error:  # the last for an unusual kernel version
            raise Unavailable(getattr(error, "strerror", None) or str(error)) from None
        if self._users_shared_file:
            closed = (
                f" DataLoader workers cannot start: they need {SHARED_MEMORY}, which stays read-only as long "
                f"as it holds files such as {self._users_shared_file}."
            )
            self.description, self.advice = self.description + closed, self.advice + closed

    def _make_rules(self) -> Any:
        from landlock import FSAccess, Ruleset, landlock_abi_version

        if landlock_abi_version() < _LEAST_LANDLOCK_ABI:
            raise Unavailable("before Linux 6.2, it cannot stop a file from being truncated")
        harmless = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
        rules = Ruleset(FSAccess.all() & ~harmless)
        rules.allow(self.folder)
        write = FSAccess.WRITE_FILE | FSAccess.TRUNCATE
        rules.allow("/proc", *_devices(), rules=write)  # CUDA names its threads through /proc
        # A rule covers a whole folder, so it cannot let workers make new files and also protect old ones.
        if SHARED_MEMORY.is_dir() and not self._users_shared_file:
            rules.allow(SHARED_MEMORY, rules=write | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE)
        return rules

    def start(self, command: list[str], variables: Mapping[str, str], scratch: Path, **how: Any) -> Process:
        (temporary := scratch / "tmp").mkdir()
        with contextlib.suppress(OSError):  # the job may read data that was staged in the real one
            for entry in Path(tempfile.gettempdir()).iterdir():
                (temporary / entry.name).symlink_to(entry)
        environment = {**variables, **self._cache_variables(), "TMPDIR": str(temporary)}

        def restricted() -> Process:
            self._rules.apply()
            return subprocess.Popen(command, env=environment, **how)

        return _in_new_thread(restricted)

    def discard(self, scratch: Path) -> None:
        processes.remove(scratch / "tmp")


@contextlib.contextmanager
def best(allow_writes: bool = False) -> Iterator[Sandbox]:
    """An overlay wherever the host allows one, because it costs the job nothing. Raises TrialError."""
    places = (tempfile.gettempdir(), *_TEMPORARY, os.path.expanduser("~/.cache"))
    on_disk = (place for place in places if os.access(place, os.W_OK) and _is_on_disk(Path(place)))
    with processes.workspace(next(on_disk, None)) as folder:
        yield _choose(folder, allow_writes)


def _choose(folder: Path, allow_writes: bool) -> Sandbox:
    reasons = []
    for kind in (Overlay, Sandbox if allow_writes else Landlock):
        try:
            return kind(folder)
        except Unavailable as reason:
            reasons.append(reason)
    raise TrialError(
        f"this host cannot keep trials from changing your files. It offers neither an overlay ({reasons[0]}) "
        f"nor Landlock ({reasons[1]}). Give the job an output folder that you can spare, and pass "
        "--allow-writes."
    )


def _program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path=os.defpath):
        return found
    raise Unavailable(f"util-linux's {name} is not installed")


def _is_on_disk(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        types, real = overlay.mount_types(), folder.resolve()
        return next((types[point] for point in (real, *real.parents) if point in types), "") in _DISKS
    return False


def _links() -> Iterator[str]:
    """A link in the working folder often leads to the job's output folder."""
    with contextlib.suppress(OSError), os.scandir() as entries:
        yield from (entry.name for entry in itertools.islice(entries, 1000) if entry.is_symlink())


def _real_paths(words: Iterable[str]) -> list[str]:
    """Resolving a path also makes an automounter mount it, which it cannot do inside the namespace."""
    return list(dict.fromkeys(map(os.path.realpath, words)))


def _in_new_thread(function: Callable[[], Any]) -> Any:
    """Landlock restricts the thread that applies it, and that thread's children, for good."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _devices() -> Iterator[str]:
    """Accelerators, network cards, terminals and /dev/null, but no disks."""
    yield from filter(os.path.isdir, ["/dev/pts"])
    for folder, subfolders, names in os.walk("/dev"):
        subfolders[:] = [name for name in subfolders if name not in ("shm", "pts")]
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISCHR(os.lstat(path).st_mode):
                    yield path


def _files_in_shared_memory() -> Iterator[Path]:
    """Those that this user could change or delete."""
    for folder, _, names in os.walk(SHARED_MEMORY):
        is_top = Path(folder) == SHARED_MEMORY
        for file in (Path(folder, name) for name in names if not (is_top and _SEGMENT.match(name))):
            with contextlib.suppress(OSError):
                may_delete = file.lstat().st_uid == os.geteuid() if is_top else os.access(folder, os.W_OK)
                if may_delete or os.access(file, os.W_OK):
                    yield file
