"""Job files, flags, option validation, and the configuration of `sparkkm submit`."""

import dataclasses
import os
import subprocess
import sys

import pytest

from sparkkm import InputError
from sparkkm.etl.arguments import parse_arguments
from sparkkm.etl.cli import main
from sparkkm.etl.config import JobConfig, load_job_config
from sparkkm.etl.options import COMMAND_OPTIONS, HELP_SECTIONS, OPTION_TO_PARAM
from sparkkm.etl.submit import select_python_interpreters
from tests.helpers import ROOT
from tests.processes import SPARKKM


def load_job_text(tmp_path, text, variables=None, **flags):
    (tmp_path / "job.toml").write_text('input = "in"\noutput = "out"\n' + text)
    return load_job_config("fit", flags, str(tmp_path / "job.toml"), variables or {})


def test_load_job_config_with_flags_and_variables_overrides_file(tmp_path, monkeypatch):
    monkeypatch.setenv("K", "2..4")
    text = """
        k = "${K}"
        seed = 1
        max-iter = 3
        run_id = "${DAY}-$${x}"
        [spark]
        spark.a = true
        spark.b = 1
    """
    job = load_job_text(tmp_path, text, {"DAY": "mon"}, seed="7", spark={"spark.b": "2"})
    assert job.k == [2, 3, 4]
    assert job.run_id == "mon-${x}"
    assert job.spark == {"spark.a": "true", "spark.b": "2"}
    assert job.estimator_params == {"seed": 7, "maxIter": 3, "distanceCol": "cluster_distance"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k = 3\nscalling = 'range'", "no option 'scalling'. Did you mean 'scaling'"),
        ("k = 3\nhandleInvalid = 'skip'", "Did you mean 'invalid'"),
        ("k = 3\ndistance = 'cosin'", "Did you mean 'cosine'"),
        ("k = 0", "k must be at least 1"),
        ("k = '9..2'", "starts above its end"),
        ("seed = 1", "--k is missing"),
        ("k = 3\nrun_id = '${NOT_SET}'", r"uses \$\{NOT_SET\}, which is not set"),
        ("k = 3\nmethod = 'swap'", "--method does not apply to --algorithm kmeans"),
        ("k = 3\nmax_drift = 0", "--max-drift needs --previous"),
        ("k = 3\ndistance = 'haversine'\nscaling = 'range'", "has nothing to scale"),
        ("k = 3\nseed = 'x'", "seed needs an integer, not 'x'"),
        ("k = = 3", "not valid TOML"),
    ],
)
def test_load_job_config_with_invalid_option_names_it(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_job_text(tmp_path, text)


def test_main_with_config_error_exits_2_without_importing_pyspark_or_numpy():
    script = (
        "import sys; from sparkkm.etl.cli import main; "
        "print(main(['fit', 'a', 'b', '--k', '0']), {'pyspark', 'numpy'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "2 set()\n"
    )


@pytest.mark.parametrize("command", ["fit", "predict", "submit"])
def test_main_with_help_flag_prints_usage(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"sparkkm {command}" in capsys.readouterr().out


def test_spark_job_without_java_prints_one_error_line(tmp_path):
    command = [sys.executable, "-m", "sparkkm", "fit", "a", "b", "--k", "2", "--engine", "spark"]
    process = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(tmp_path)})
    # A slow start adds progress lines.
    [error_line] = [line for line in process.stderr.splitlines() if " INFO " not in line]
    assert process.returncode == 1
    assert "install Java 17" in error_line


def test_select_python_interpreters_by_master_sets_only_local_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.delenv("MASTER", raising=False)
    assert set(select_python_interpreters([], {})) == {"PYSPARK_DRIVER_PYTHON", "PYSPARK_PYTHON"}
    assert set(select_python_interpreters(["--conf", "spark.master=yarn"], {})) == {
        "PYSPARK_DRIVER_PYTHON"
    }
    (tmp_path / "spark-defaults.conf").write_text("spark.master yarn\n")
    assert set(select_python_interpreters([], {})) == {"PYSPARK_DRIVER_PYTHON"}
    (tmp_path / "own.conf").write_text("spark.master=yarn\nspark.submit.deployMode=cluster\n")
    assert select_python_interpreters(["--properties-file", str(tmp_path / "own.conf")], {}) == {}


def test_submit_without_pyspark_merges_site_user_and_job_properties(tmp_path):
    """A script stands in for a vendor's spark-submit, and shows the file that it was given."""
    for directory in ("bin", "conf", "pyspark"):
        (tmp_path / directory).mkdir()
    (tmp_path / "pyspark/__init__.py").write_text("raise ImportError")
    (tmp_path / "conf/spark-defaults.conf").write_text("spark.yarn.queue etl")
    (tmp_path / "bin/spark-submit").write_text('#!/bin/sh\necho "$@"\ncat "$6"\n')
    (tmp_path / "bin/spark-submit").chmod(0o755)
    options = [
        "--properties-file",
        ROOT / "conf/spark-yarn.conf",
        "--files",
        ROOT / "conf/segments.toml",
        "--conf",
        "spark.other=hunter2",
    ]
    job = [
        "fit",
        "--config",
        "segments.toml",
        "s3a://key:hunter2@127.0.0.1/in",
        "--var",
        "DATA=/d",
        "--var",
        "DAY=1",
        "--spark",
        "spark.key=hunter2",
    ]
    process = subprocess.run(
        [*SPARKKM, "submit", *options, "--", *job],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"SPARK_HOME": str(tmp_path)},
    )
    assert process.returncode == 0, process.stderr
    command, properties = process.stdout.split("\n", 1)
    assert "hunter2" not in command
    assert "spark.other=hunter2" in properties
    for line in ("spark.yarn.queue etl", "spark.executor.instances", "spark.key=hunter2"):
        assert line in properties


def test_load_job_config_with_delimiter_flag_overrides_source_option(tmp_path):
    (tmp_path / "job.toml").write_text('k = 2\n[source_option]\nsep = ";"\n')
    flags = {"input": "in.csv", "output": "out", "delimiter": "|"}
    assert load_job_config("fit", flags, str(tmp_path / "job.toml"), {}).delimiter == "|"


def test_help_sections_list_every_option_once():
    listed = [name for names in HELP_SECTIONS.values() for name in names]
    options = {name for command in COMMAND_OPTIONS for name in COMMAND_OPTIONS[command]}
    assert sorted(listed) == sorted(options - {"input", "output", "model"})


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_job_config_fields_match_declared_options_and_defaults(command):
    field_names = {field.name for field in dataclasses.fields(JobConfig)}
    options = COMMAND_OPTIONS[command]
    assert set(options) - set(OPTION_TO_PARAM) <= field_names
    defaults = JobConfig(command=command).to_options()
    assert {name: value for name, value in defaults.items() if value != ""} == {
        name: option.default for name, option in options.items() if option.default is not None
    }


def test_job_config_repr_with_password_omits_it():
    assert "hunter2" not in repr(JobConfig(source_option={"password": "hunter2"}))


def test_rollback_with_file_of_fit_job_takes_output_but_not_run_id(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('output = "out"\nk = 2\nrun_id = "${DAY}"\noutput_table = "segments"')
    job = load_job_config("rollback", {"run_id": "monday"}, str(path), {})
    assert (job.output, job.run_id, job.output_table) == ("out", "monday", None)
    with pytest.raises(InputError, match="RUN_ID is missing"):
        load_job_config("rollback", {}, str(path), {"DAY": "tuesday"})


def test_parse_arguments_of_rollback_with_job_file_takes_one_argument_as_run_id():
    assert parse_arguments(["rollback", "--config", "job.toml", "mon"]).flags == {"run_id": "mon"}
