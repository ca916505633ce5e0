"""Runs a command in a view of the file system whose changes all go to a throw-away folder.

`sandbox.py` starts this file as a script, in a mount namespace that util-linux's `unshare` has made. It
imports only the standard library, so that the trial's start-up hook does not load here.

The view is a new root. Each part of it is an overlay, a copy, or read-only, apart from /proc, /sys and the
folders that are shared on purpose. bubblewrap cannot build it, because its overlays fail on a folder that
has a mount below it.
"""

import collections
import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_KERNELS_OWN = (Path("/proc"), Path("/sys"))
#: Where an overlay cannot copy a file on demand, it is copied in advance. These bound that work.
_MOST_ENTRIES, _MOST_BYTES = 2000, 64 << 20
#: Each entry of a rebuilt folder costs a mount, so one that the job does not name may have only this many.
_FEW_ENTRIES = 100
#: The kernel refuses a read-only remount that drops one of these flags.
_LOCKED_FLAGS = {"nosuid": "ST_NOSUID", "nodev": "ST_NODEV", "noexec": "ST_NOEXEC"}


@dataclass(frozen=True)
class Request:
    command: list[str]
    #: The folder for all that the command writes. With `memory_bytes`, a tmpfs of that size covers it.
    layers: str
    memory_bytes: int
    #: Folders that the command writes for real.
    shared: list[str]
    #: Where the job is likely to write: anywhere below the first paths, and directly in the second.
    trees: list[str]
    folders: list[str]
    #: The `mount` program, and a descriptor that receives the reason if the command cannot start.
    mount: str
    errors: int
    #: In a user namespace, the words before the command that give it the user's own ids back.
    as_user: list[str]


def mount_types() -> dict[Path, str]:
    """The file system type at each mount point."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().split(b"\n")[:-1]:
        _, point, kind, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), point)
        found[Path(os.fsdecode(point))] = os.fsdecode(kind)
    return found


def _sockets() -> Iterator[Path]:
    """The Unix sockets that servers listen on, such as the name service's or a GPU driver's."""
    with contextlib.suppress(OSError):
        names = re.findall(rb"^(?:\S+ +){7}(/.*)$", Path("/proc/net/unix").read_bytes(), re.M)
        yield from {Path(os.path.realpath(os.fsdecode(name))) for name in names}


def _foreign(request: Request) -> Iterator[Path]:
    """What the job is likely to write, and may have another owner or group or lie below one that has.

    A user namespace knows only the user's own ids, so an overlay cannot copy such a file or folder.
    """
    for path in map(Path, request.trees + request.folders):
        yield next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
    for path in map(Path, request.trees):
        waiting, seen = collections.deque([path]), 1
        while waiting:
            with contextlib.suppress(OSError):
                status = (found := waiting.popleft()).lstat()
                is_folder = stat.S_ISDIR(status.st_mode)
                is_plain = is_folder or stat.S_ISREG(status.st_mode)
                if is_plain and (status.st_uid or status.st_gid) and os.access(found, os.W_OK):
                    yield found
                if is_folder:
                    with os.scandir(found) as entries:
                        children = [Path(entry) for entry in itertools.islice(entries, _MOST_ENTRIES - seen)]
                    waiting += children
                    seen += len(children)


def _copy_permissions(source: Path, copy: Path) -> None:
    with contextlib.suppress(OSError):
        status = source.stat()
        mode = stat.S_IMODE(status.st_mode)
        try:
            os.chown(copy, status.st_uid, status.st_gid)
        except OSError:  # the user now owns the copy, and gets the rights that they have to the source
            rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(source, right))
            mode = mode & ~stat.S_IRWXU | rights << 6
        copy.chmod(mode)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


class _View:
    def __init__(self, request: Request) -> None:
        self._request, self._layers = request, Path(request.layers)
        self._types = mount_types()
        self._foreign = list(dict.fromkeys(_foreign(request))) if request.as_user else []
        self._named = set(map(Path, request.trees + request.folders))
        self._spare_bytes = _MOST_BYTES
        # Only the host's root may set the attributes with which an overlay renames a folder.
        is_hosts_root = "4294967295" in Path("/proc/self/uid_map").read_text()
        self._options = "redirect_dir=on" if is_hosts_root else "userxattr"
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 10):
            self._options += ",volatile"  # or the end of a trial would wait for the whole disk to be synced
        if request.memory_bytes:
            self._mount_memory(self._layers, request.memory_bytes)
        self._root = self._new_folder()

    def enter(self) -> None:
        folder = os.getcwd()
        self._mirror(Path("/"))
        for path in self._request.shared:
            self._mount("--bind", path, self._inside(Path(path)))
        for socket in _sockets():  # a connection does not pass through an overlay
            with contextlib.suppress(OSError):
                if socket.is_socket():
                    self._mount("--bind", socket, self._inside(socket))
        # After a plain chroot, the kernel would refuse the command a user namespace.
        os.chdir(self._root)
        self._mount("--move", ".", "/")
        os.chroot(".")
        os.chdir(folder)

    def _mirror(self, path: Path) -> None:
        """Make `path` and all mounts below it appear in the view."""
        try:
            is_read_only = os.statvfs(path).f_flag & os.ST_RDONLY
        except OSError:  # the command cannot reach it either
            return
        if path.resolve() != path:  # a later mount hides this one, and has a link in its place
            return
        if path in _KERNELS_OWN:
            return self._mount("--rbind", path, self._inside(path))
        below = [point for point in self._types if path in point.parents]
        nested = [point for point in below if set(below).isdisjoint(point.parents)]
        # Devices can be written on a read-only mount, and cannot be opened through a user's overlay.
        if is_read_only or path == Path("/dev") or self._types.get(path) in ("devpts", "autofs"):
            self._bind_read_only(path)
        elif not path.is_dir():
            if self._copy(path, copy := self._new_folder() / "copy"):
                self._mount("--bind", copy, self._inside(path))
            else:
                self._bind_read_only(path)
        elif not self._overlay(path, nested):
            if nested and self._rebuild(path):
                return
            self._bind_read_only(path)
            if nested:  # the entries that lead to a mount or to a path of the job's can still be mirrored
                wanted = (inner for inner in (*nested, *self._named) if path in inner.parents)
                nested = list({path / inner.relative_to(path).parts[0] for inner in wanted})
        for point in nested:
            self._mirror(point)

    def _overlay(self, path: Path, nested: list[Path]) -> bool:
        """False if the kernel refuses. It does in a user namespace wherever a mount lies below `path`."""
        if nested and self._request.as_user:
            return False
        layer = self._new_folder()
        if path == SHARED_MEMORY.resolve():  # workers pass their batches through it, so it stays in memory
            self._mount_memory(layer, shutil.disk_usage(path).total)
        (layer / "lower").symlink_to(path)  # the path itself may hold the commas and colons of the options
        (layer / "work").mkdir()
        (upper := layer / "upper").mkdir()
        self._copy_foreign(path, nested, upper)
        options = f"lowerdir=lower,upperdir=upper,workdir=work,{self._options}"
        try:
            self._mount("-t", "overlay", "-o", options, "overlay", self._inside(path), cwd=layer)
        except OSError:
            return False
        return True

    def _copy_foreign(self, path: Path, nested: list[Path], upper: Path) -> None:
        """Put into the upper layer what the overlay could not copy there itself."""
        folders = {path: upper}
        for found in self._foreign:
            if path in found.parents and not any(map(found.is_relative_to, nested)):
                with contextlib.suppress(OSError):
                    (copy := upper / found.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
                    for folder in (found, *found.parents)[: len(found.relative_to(path).parts)]:
                        if folder.is_dir():
                            folders[folder] = upper / folder.relative_to(path)
                    if not self._copy(found, copy) and found.is_dir():
                        copy.mkdir(exist_ok=True)
        for folder, copy in folders.items():
            _copy_permissions(folder, copy)

    def _rebuild(self, path: Path) -> bool:
        """Stand in for an overlay with a new folder that mirrors each entry. False if there are too many."""
        try:
            entries = list(path.iterdir())
        except OSError:
            return False
        if len(entries) > (_MOST_ENTRIES if path in self._named else _FEW_ENTRIES):
            return False
        self._mount("--bind", folder := self._new_folder(), self._inside(path))
        for entry in entries:
            copy = folder / entry.name
            if os.path.islink(entry):
                copy.symlink_to(entry.readlink())
            elif not self._copy(entry, copy):
                if os.path.isdir(entry):
                    copy.mkdir()
                else:
                    copy.touch()
                self._mirror(entry)
        _copy_permissions(path, folder)
        return True

    def _copy(self, file: Path, copy: Path) -> bool:
        """Copy a regular file, unless it is too large."""
        try:
            if not file.is_file() or (size := file.stat().st_size) > self._spare_bytes:
                return False
            shutil.copyfile(file, copy)
        except OSError:
            copy.unlink(missing_ok=True)
            return False
        self._spare_bytes -= size
        _copy_permissions(file, copy)
        return True

    def _bind_read_only(self, path: Path) -> None:
        """The mounts below it come along as they are, so the caller must cover them."""
        flags = os.statvfs(path).f_flag
        self._mount("--rbind", path, self._inside(path))
        if not flags & os.ST_RDONLY:
            kept = [name for name, flag in _LOCKED_FLAGS.items() if flags & getattr(os, flag)]
            self._mount("-o", ",".join(["remount,bind,ro", *kept]), "none", self._inside(path))

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._layers))

    def _mount_memory(self, folder: Path, size: int) -> None:
        self._mount("-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder)

    def _mount(self, *arguments: str | Path, cwd: Path | None = None) -> None:
        command = [self._request.mount, "--no-mtab", "--no-canonicalize", "--internal-only", *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, env={})
        if done.returncode:
            raise OSError(errno.EPERM, os.fsdecode(done.stderr).partition("\n")[0].rstrip("."))


def _main(request: Request) -> None:
    os.set_inheritable(request.errors, False)
    try:
        _View(request).enter()
        if not shutil.which(program := request.command[0]):
            code = errno.EACCES if os.sep in program and os.path.exists(program) else errno.ENOENT
            raise OSError(code, os.strerror(code))
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, which the command must not inherit
            signal.signal(ignored, signal.SIG_DFL)
        command = [*request.as_user, *request.command]
        os.execvp(command[0], command)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        os.write(request.errors, os.fsencode(f"{error.strerror}{where}"))
        sys.exit(1)


if __name__ == "__main__":
    _main(Request(**json.loads(Path(sys.argv[1]).read_text())))
