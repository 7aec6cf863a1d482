"""Mount points and POSIX permissions of local directories, which Hadoop does not expose."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from sparkkm.errors import InputError

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_MOUNT_POINT_FIELD = 4
_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")


def check_movable(output_directory: Path) -> None:
    """Raise InputError if `output_directory` cannot be renamed, which publishing has to do."""
    if not output_directory.is_dir():
        return
    if mount_point := _find_mount_point(output_directory):
        raise InputError(
            f"OUTPUT ({output_directory}) cannot be replaced, because {mount_point} is a mount "
            f"point. Give a directory inside it as OUTPUT, such as {mount_point / 'result'}."
        )
    if not os.access(output_directory, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(
            f"OUTPUT ({output_directory}) cannot be replaced, because this user lacks permission "
            "to write to it. Change its permissions, or choose another OUTPUT."
        )


def check_can_move_into(directory: Path, source_parent: Path) -> None:
    """Raise InputError unless an entry of `source_parent` can be renamed into `directory`."""
    if _find_mount_point(directory) or directory.stat().st_dev != source_parent.stat().st_dev:
        raise InputError(
            f"Outputs cannot be moved into {directory}, because it is a mount point or on another "
            f"file system than {source_parent}. Make it an ordinary directory there."
        )
    if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(
            f"Outputs cannot be moved into {directory}, because this user lacks permission to "
            "write to it. Change its permissions."
        )


def copy_local_permissions(source: Path, destination: Path, may_widen: bool = True) -> None:
    """Give `destination` the mode and ACLs of `source`, and its owner and group where permitted.

    Unless `may_widen`, the mode of `destination` gains no bit.
    """
    expected = source.stat()
    actual = destination.stat()
    mode = stat.S_IMODE(expected.st_mode)
    if actual.st_uid != expected.st_uid:
        with suppress(OSError):  # only root can change an owner
            os.chown(destination, expected.st_uid, -1)
    if actual.st_gid != expected.st_gid:
        try:
            os.chown(destination, -1, expected.st_gid)
        except OSError:  # a different group gets only the permissions of "others"
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if not may_widen:
        mode &= actual.st_mode
    if hasattr(os, "getxattr"):
        for attribute in _ACL_ATTRIBUTES:
            with suppress(OSError):  # `destination` may have inherited an ACL that `source` lacks
                os.removexattr(destination, attribute)
            with suppress(OSError):
                os.setxattr(destination, attribute, os.getxattr(source, attribute))
    if stat.S_IMODE(destination.stat().st_mode) != mode:
        destination.chmod(mode)


def _find_mount_point(directory: Path) -> Path | None:
    """Return a mount point that is `directory` or lies inside it, if there is one."""
    if os.path.ismount(directory):
        return directory
    # Only Linux's mount table shows a bind mount within one file system.
    with suppress(OSError):
        for line in _MOUNT_TABLE.read_bytes().splitlines():
            escaped = line.split(b" ")[_MOUNT_POINT_FIELD]
            unescaped = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
            mount_point = Path(os.fsdecode(unescaped))
            if mount_point.is_relative_to(directory):
                return mount_point
    return None
