"""The file operations that listing, overlap checks and publishing need, on any file system."""

import re
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


def strip_file_scheme(uri: str) -> str:
    """Return a `file:` URI as an absolute path, and any other URI unchanged."""
    return re.sub(r"^file:/+", "/", uri)


class DirectoryEntry(NamedTuple):
    """One entry of a directory listing."""

    path: "StoragePath"
    # In bytes, or None for a directory.
    size: int | None


class StoragePath(ABC):
    """A fully qualified path, with operations like those of `pathlib.Path`.

    A failed operation raises OSError.
    """

    def __str__(self) -> str:
        return strip_file_scheme(self.uri)

    @abstractmethod
    def __truediv__(self, name: str) -> "StoragePath":
        """Return the path of the entry `name`, which may have several components."""

    @property
    @abstractmethod
    def uri(self) -> str:
        """The path with its scheme and authority, as Hadoop prints it: without percent-encoding."""

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.uri.rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> "StoragePath":
        """The parent directory. A root is its own parent."""

    @property
    def local_path(self) -> Path | None:
        """The `pathlib.Path`, or None on any file system but the local one."""
        return None

    def list_ancestors(self) -> list["StoragePath"]:
        """Return the directories from the parent up to the root."""
        parent = self.parent
        return [] if parent.uri == self.uri else [parent, *parent.list_ancestors()]

    def resolve_symlinks(self) -> "StoragePath":
        """Return the real path on the local file system, and this path on any other."""
        return self

    @abstractmethod
    def exists(self) -> bool:
        """Whether a file or a directory is at this path."""

    @abstractmethod
    def is_directory(self) -> bool:
        """Whether a directory is at this path."""

    @abstractmethod
    def get_modification_time(self) -> float:
        """Return the time of the last change in epoch seconds, by the file system's clock."""

    @abstractmethod
    def list_entries(self) -> list[DirectoryEntry]:
        """Return the sorted entries of this directory, or the entry of this file."""

    def list_children(self) -> list["StoragePath"]:
        """Return the sorted paths in this directory, or none if this is not a directory."""
        return [entry.path for entry in self.list_entries()] if self.is_directory() else []

    def has_child_matching(self, pattern: str) -> bool:
        """Whether the name of any entry in this directory matches the `fnmatch` `pattern`."""
        return any(fnmatchcase(child.name, pattern) for child in self.list_children())

    def build_manifest(self) -> dict[str, int]:
        """Return the size in bytes of every file below this directory, by relative path."""
        manifest: dict[str, int] = {}
        for child, size in self.list_entries():
            if size is None:
                nested = child.build_manifest()
                manifest |= {f"{child.name}/{path}": nested[path] for path in nested}
            else:
                manifest[child.name] = size
        return manifest

    @abstractmethod
    def expand_glob(self) -> list["StoragePath"]:
        """Return the sorted paths that this path matches as a Hadoop glob pattern."""

    @abstractmethod
    def read_prefix(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` from the start of the file, decompressed by its extension."""

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the content of the file, as it is stored."""

    @abstractmethod
    def write_bytes(self, content: bytes) -> None:
        """Create or replace the file with `content`, creating its parent directories."""

    def write_text(self, text: str = "") -> None:
        """Create or replace the file with `text` in UTF-8, creating its parent directories."""
        self.write_bytes(text.encode())

    @abstractmethod
    def create_directory(self) -> None:
        """Create this directory and its parents, unless they exist."""

    @abstractmethod
    def copy_permissions_to(self, destination: "StoragePath", may_widen: bool = True) -> None:
        """Give `destination` this path's mode and ACL, and its owner and group where permitted.

        Unless `may_widen`, the mode of `destination` gains no bit.
        """

    @abstractmethod
    def move_to(self, destination: "StoragePath") -> None:
        """Rename this path to `destination`. Raise OSError if that exists."""

    @abstractmethod
    def delete(self, recursive: bool = True) -> None:
        """Delete this file or directory if it exists."""
