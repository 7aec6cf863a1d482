"""Paths on the local file system, which need no Java."""

import glob
import os
import re
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.storage.local_files import copy_local_permissions
from sparkkm.etl.storage.path import DirectoryEntry, StoragePath, strip_file_scheme
from sparkkm.etl.storage.umask import create_directories, write_file

# By extension: the compressions that PyArrow reads. Hadoop frames the others in a way of its own.
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
HADOOP_CODEC_EXTENSIONS = (".lz4", ".snappy", ".deflate")
_URI_SCHEME = re.compile(r"[A-Za-z][\w+.-]*:/")


def is_local_path(text: str) -> bool:
    """Whether `text` is a `file:` URI, or has no scheme."""
    return text.startswith("file:/") or not _URI_SCHEME.match(text)


@dataclass(frozen=True)
class LocalPath(StoragePath):
    """An absolute path on this machine."""

    _path: Path

    @staticmethod
    def from_string(text: str) -> "LocalPath":
        """Resolve a `file:` URI, or a path relative to the working directory."""
        path = re.sub(r"^file://localhost/", "/", text)
        return LocalPath(Path(os.path.abspath(strip_file_scheme(path))))  # noqa: PTH100

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self._path / name)

    @property
    def uri(self) -> str:
        """The path with the scheme `file:`."""
        return f"file:{self._path}"

    @property
    def parent(self) -> "LocalPath":
        """The parent directory. The root is its own parent."""
        return LocalPath(self._path.parent)

    @property
    def local_path(self) -> Path:
        """The `pathlib.Path`."""
        return self._path

    def resolve_symlinks(self) -> "LocalPath":
        """Return the real path."""
        return LocalPath(Path(os.path.realpath(self._path)))

    def exists(self) -> bool:
        """Whether a file or a directory is at this path, and this user may see it."""
        return os.path.exists(self._path)  # noqa: PTH110

    def is_directory(self) -> bool:
        """Whether a directory is at this path, and this user may see it."""
        return os.path.isdir(self._path)  # noqa: PTH112

    def get_modification_time(self) -> float:
        """Return the time of the last change in epoch seconds."""
        return self._path.stat().st_mtime

    def list_entries(self) -> list[DirectoryEntry]:
        """Return the sorted entries of this directory, or the entry of this file.

        An entry that another process deletes meanwhile is omitted. A broken link has the size of
        the link itself, so that a reader fails on it instead of skipping it.
        """
        paths = sorted(self._path.iterdir(), key=str) if self.is_directory() else [self._path]
        entries = []
        for path in paths:
            try:
                status = path.stat() if path.exists() else path.lstat()
            except FileNotFoundError:
                if path == self._path:
                    raise
                continue
            size = None if stat.S_ISDIR(status.st_mode) else status.st_size
            entries.append(DirectoryEntry(LocalPath(path), size))
        return entries

    def expand_glob(self) -> list[StoragePath]:
        """Return the sorted paths that this path matches as a Hadoop glob pattern.

        Unlike `glob.glob`, it raises InputError at an unreadable directory, which may hold matches.
        """
        import bracex  # executors import this module, and may lack this package

        matches: set[Path] = set()
        try:
            for pattern in bracex.expand(str(self._path), keep_escapes=True, limit=0):
                root, *components = Path(pattern).parts
                matches.update(reduce(_match_children, components, [Path(root)]))
        except PermissionError as error:
            raise InputError(
                f"{self} may match files in {error.filename}, which this user cannot read. Restore "
                "access to it, or exclude it from the glob."
            ) from None
        return [LocalPath(path) for path in sorted(matches, key=str)]

    def read_prefix(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` from the start of the file, decompressed if PyArrow can."""
        try:
            with pa.input_stream(self._path, ARROW_CODECS.get(self._path.suffix)) as stream:
                return bytes(stream.read(max_bytes))
        except OSError as error:
            raise InputError(
                f"{self} is damaged, truncated or unreadable ({error}). Replace it, or exclude it "
                "with a glob."
            ) from None

    def read_bytes(self) -> bytes:
        """Return the content of the file, as it is stored."""
        return self._path.read_bytes()

    def write_bytes(self, content: bytes) -> None:
        """Create or replace the file with `content`, creating its parent directories."""
        self.parent.create_directory()
        write_file(self._path, content)

    def create_directory(self) -> None:
        """Create this directory and its parents, unless they exist."""
        create_directories(self._path)

    def copy_permissions_to(self, destination: StoragePath, may_widen: bool = True) -> None:
        """Give `destination` this path's mode and ACL, and its owner and group where permitted."""
        assert destination.local_path
        copy_local_permissions(self._path, destination.local_path, may_widen)

    def move_to(self, destination: StoragePath) -> None:
        """Rename this path to `destination`. Raise OSError if that exists."""
        assert destination.local_path
        if destination.exists():
            raise OSError(f"Could not move {self} to {destination}, which exists.")
        destination.parent.create_directory()
        self._path.rename(destination.local_path)

    def delete(self, recursive: bool = True) -> None:
        """Delete this file or directory if it exists. A link is deleted, and not its target."""
        if self._path.is_symlink() or not self.is_directory():
            self._path.unlink(missing_ok=True)
        elif recursive:
            # Another run may be deleting the same files, so only the outcome is checked.
            shutil.rmtree(self._path, ignore_errors=True)
            if self.exists():
                raise OSError(f"Could not delete {self}.")
        else:
            with suppress(FileNotFoundError):
                self._path.rmdir()


def _match_children(directories: list[Path], component: str) -> list[Path]:
    """Return the entries of `directories` that one `component` of a Hadoop glob matches."""
    # Hadoop escapes with a backslash, and negates a character class with ^.
    pattern = re.sub(
        r"\\(.)|\[\^", lambda match: glob.escape(match[1]) if match[1] else "[!", component
    )
    if glob.escape(pattern) == pattern:  # a literal name needs no permission to list
        return [path / pattern for path in directories if (path / pattern).exists()]
    children = (child for path in directories if path.is_dir() for child in path.iterdir())
    return [child for child in children if fnmatchcase(child.name, pattern)]
