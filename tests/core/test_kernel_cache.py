"""The kernel cache, as separate processes share it."""

import os
import subprocess
import sys

import pytest

from sparkkm.core.kernels import cache_directories
from tests.helpers import ROOT

# It prints the kernel's result, and how many times this process compiled it.
_SCRIPT = """
import sys, numba.core.event
from sparkkm.core.kernels.compiled import kernel

@kernel
def add_one(value):
    return value + 1

with numba.core.event.install_recorder("numba:compile") as recorder:
    print(add_one(eval(sys.argv[1])), sum(event.is_start for _, event in recorder.buffer))
"""


@pytest.fixture
def start_script(tmp_path):
    """Return a function that starts _SCRIPT on a value, with its cache under tmp_path/cache."""
    (tmp_path / "script.py").write_text(_SCRIPT)

    def start_process(value):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, tmp_path / "script.py", value]
        environment["PYTHONPATH"] = str(ROOT)
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    return start_process


def read_output(process):
    """Wait for a process of _SCRIPT, and return its result and its compile count."""
    output, _ = process.communicate()
    assert process.returncode == 0
    result, compile_count = output.split()
    return float(result), int(compile_count)


def test_kernel_in_concurrent_processes_compiles_each_signature_once(start_script):
    processes = [start_script(value) for value in ("1", "1", "1", "0.5", "0.5")]
    outputs = sorted(map(read_output, processes))
    assert outputs == [(1.5, 0), (1.5, 1), (2, 0), (2, 0), (2, 1)]


def test_kernel_with_truncated_file_is_compiled_and_saved_again(start_script, tmp_path):
    assert read_output(start_script("1")) == (2, 1)
    [file] = tmp_path.glob("cache/*/*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert read_output(start_script("1")) == (2, 1)
    assert read_output(start_script("1")) == (2, 0)


@pytest.fixture
def find_fallback_directory(monkeypatch, tmp_path):
    """Return `get_writable_directory` for a process with no writable package or home."""
    (tmp_path / "file").touch()
    (tmp_path / "temp").mkdir()
    (tmp_path / "scratch").mkdir()
    unwritable = [tmp_path / "file/cache"]
    monkeypatch.setattr(cache_directories, "_iter_runtime_directories", lambda: unwritable)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    monkeypatch.setenv("SPARK_LOCAL_DIRS", f"{tmp_path}/scratch,{tmp_path}/other")
    return cache_directories.get_writable_directory.__wrapped__


def test_writable_directory_without_home_is_private_and_temporary(
    find_fallback_directory, tmp_path
):
    directory = find_fallback_directory()
    assert directory.parents[1] == tmp_path / "temp"
    assert directory.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["open to others", "symbolic link"])
def test_writable_directory_with_untrusted_temporary_one_is_in_scratch(
    find_fallback_directory, tmp_path, kind
):
    untrusted = tmp_path / f"temp/sparkkm-kernels-{os.getuid()}"
    if kind == "symbolic link":
        (tmp_path / "target").mkdir(0o700)
        untrusted.symlink_to(tmp_path / "target")
    else:
        untrusted.mkdir()
        untrusted.chmod(0o777)
    assert find_fallback_directory().parents[1] == tmp_path / "scratch"


@pytest.mark.parametrize(("has_avx2", "expected"), [(True, "x86-64-v3"), (False, "generic")])
def test_portable_cpu_name_by_features_is_one_that_the_machine_runs(
    monkeypatch, has_avx2, expected
):
    features = dict.fromkeys(cache_directories._X86_64_V3_FEATURES, True) | {"avx2": has_avx2}
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: features)
    assert cache_directories.get_portable_cpu_name() == expected


def test_dense_fit_with_cached_kernels_imports_no_slow_module():
    code = (
        "import sys, numpy, pandas;"
        "from sparkkm.core import config, training;"
        "from sparkkm.core.data.pandas import PandasTable;"
        "rows = pandas.DataFrame(numpy.random.default_rng(0).random((50, 2)), columns=['x', 'y']);"
        "params = {'k': 2, 'featuresCols': ['x', 'y'], 'scaling': 'standard'};"
        "training.train_model(PandasTable(rows), config.create_fit_config('kmeans', params));"
        "print({'scipy.linalg', 'numba.np.linalg', 'matplotlib', 'sqlglot'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)  # it fills the cache
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "set()"
