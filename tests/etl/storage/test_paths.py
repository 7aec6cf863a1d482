"""LocalPath behaves as Hadoop's file system does, which is the independent answer here."""

import errno
import gzip
import stat
from pathlib import Path

import pytest

from sparkkm import InputError
from sparkkm.etl.storage.hadoop_path import HadoopPath
from sparkkm.etl.storage.local_path import LocalPath, is_local_path

FILES = ("a.csv", "b.csv", ".c.csv", "A.txt", "x y/d=1/e.csv", "x y/d=2/e.csv", "[z]/f.csv")


@pytest.fixture(params=["local", "hadoop"])
def resolve_path(request):
    if request.param == "local":
        return lambda path: LocalPath.from_string(str(path))
    spark = request.getfixturevalue("spark")

    def resolve_without_checksums(path):
        resolved = HadoopPath.from_string(spark, str(path))
        return HadoopPath(spark, resolved._file_system.getRawFileSystem(), resolved._java_path)

    return resolve_without_checksums


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", [".c.csv", "a.csv", "b.csv"]),
        ("?.{csv,txt}", ["A.txt", "a.csv", "b.csv"]),
        ("[^a].csv", ["b.csv"]),
        ("[a-b].*", ["a.csv", "b.csv"]),
        ("x y/d={1,3}/*", ["x y/d=1/e.csv"]),
        ("{x y/d=2,missing}/e.csv", ["x y/d=2/e.csv"]),
        ("**/*.csv", ["[z]/f.csv"]),
        (r"\[z\]/*", ["[z]/f.csv"]),
        ("*.parquet", []),
    ],
)
def test_expand_glob_returns_sorted_matches(resolve_path, tmp_path, pattern, expected):
    for name in FILES:
        (resolve_path(tmp_path) / name).write_text("1")
    matches = resolve_path(f"{tmp_path}/{pattern}").expand_glob()
    assert list(map(str, matches)) == [f"{tmp_path}/{name}" for name in expected]


def test_expand_glob_with_unreadable_directory_raises(tmp_path, monkeypatch):
    """The listing is made to fail, since root can read any directory."""
    for name in ("a/1.csv", "b/2.csv"):
        (LocalPath(tmp_path) / name).write_text("1")
    list_directory = Path.iterdir

    def list_unless_private(path):
        if path.name == "b":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return list_directory(path)

    monkeypatch.setattr(Path, "iterdir", list_unless_private)
    with pytest.raises(InputError, match=f"in {tmp_path}/b, which this user cannot read"):
        LocalPath(tmp_path / "*/*.csv").expand_glob()


def test_file_operations_write_list_move_and_delete(resolve_path, tmp_path):
    root = resolve_path(f"file://{tmp_path}/other/../root")
    (root / "a/b.gz").write_bytes(gzip.compress(b"hello"))
    (root / "c").write_text("é")
    assert root.uri == f"file:{tmp_path}/root"
    assert (root / "a/b.gz").read_prefix(4) == b"hell"
    assert (root / "c").read_bytes() == "é".encode()
    with pytest.raises(OSError, match="Could not move"):
        (root / "c").move_to(root / "a")
    (root / "a").move_to(root / "d")
    assert root.build_manifest() == {"c": 2, "d/b.gz": len(gzip.compress(b"hello"))}
    with pytest.raises(OSError):  # noqa: PT011
        root.delete(recursive=False)
    root.delete()
    root.delete()
    assert list(tmp_path.iterdir()) == []


def test_copy_permissions_sets_mode(resolve_path, tmp_path):
    for name, mode in (("source", 0o750), ("destination", 0o777)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    resolve_path(tmp_path / "source").copy_permissions_to(resolve_path(tmp_path / "destination"))
    assert stat.S_IMODE((tmp_path / "destination").stat().st_mode) == 0o750


def test_delete_of_directory_with_link_keeps_link_target(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/file").write_text("user data")
    (tmp_path / "directory").mkdir()
    for link in ("link", "directory/link"):
        (tmp_path / link).symlink_to(tmp_path / "target")
    for name in ("link", "directory"):
        LocalPath(tmp_path / name).delete()
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["target", "file"]


def test_is_local_path_depends_on_scheme():
    assert all(map(is_local_path, ["a.csv", "/a", "file:///a", "file:/a", "at 3:00", "a:b"]))
    assert not any(map(is_local_path, ["s3a://bucket/a", "hdfs:///a", "dbfs:/a"]))


@pytest.mark.parametrize("root", ["s3a://shop/", "hdfs://namenode:8020/", "file:/"])
def test_hadoop_path_child_of_root_keeps_scheme_and_authority(spark, root):
    """Only the URI is built: nothing connects to it."""
    path = HadoopPath(spark, None, spark._jvm.org.apache.hadoop.fs.Path(root))
    assert (path / ".out" / "a:b").uri == f"{root}.out/a:b"
