"""Secrets stay out of command lines, messages and stored files."""

import subprocess
import sys

import pytest

from sparkkm import InputError
from sparkkm.etl.cli import main
from sparkkm.etl.config import load_job_config
from sparkkm.etl.hidden_arguments import (
    HIDDEN_ARGUMENTS_VARIABLE,
    hide_arguments,
    restore_arguments,
)
from sparkkm.etl.redaction import Redactor
from tests.helpers import ROOT
from tests.processes import SPARKKM

SECRET = "Zq7Lm2Xv"
URLS = [
    f"s3a://key:{SECRET}@127.0.0.1/data",
    f"s3a://key:abc/{SECRET}@127.0.0.1/data",
    f"https://{SECRET}@127.0.0.1/data",
    f"https://127.0.0.1/data?sv=1&sig={SECRET}",
    f"jdbc:sqlserver://127.0.0.1;password={SECRET}",
    f"jdbc:oracle:thin:shop/{SECRET}@127.0.0.1",
]


def load_job_text(tmp_path, text, **variables):
    (tmp_path / "job.toml").write_text(f"k = 2\n{text}")
    return load_job_config("fit", {}, str(tmp_path / "job.toml"), variables)


@pytest.mark.parametrize("url", URLS)
def test_hide_arguments_with_credentials_anywhere_hides_and_restores_them(monkeypatch, url):
    arguments = ["fit", url, "--spark", f"a={SECRET} é", "out", f"--previous={url}"]
    arguments += [f"--var=A={SECRET}", "--source-option", f"url={SECRET}", "--k", "2"]
    visible, hidden = hide_arguments(arguments)
    assert SECRET not in " ".join(visible)
    assert (visible[4], visible[-2:]) == ("out", ["--k", "2"])
    with pytest.raises(InputError, match="did not reach"):
        restore_arguments(visible)
    monkeypatch.setenv(HIDDEN_ARGUMENTS_VARIABLE, hidden)
    assert restore_arguments(visible) == arguments


@pytest.mark.parametrize("url", URLS)
def test_redact_secrets_with_credentials_in_input_hides_them_even_out_of_context(url):
    redactor = Redactor({"input": url})
    text = redactor.redact_secrets(f"{url} refused {SECRET}") + str(redactor.redact_options())
    assert SECRET not in text
    assert text.count("127.0.0.1") == 2


def test_redact_secrets_with_source_options_hides_their_secrets():
    options = {"source_option": {"password": "pw1", "url": "jdbc:x://127.0.0.1?password=hunter2"}}
    message = "pw1 failed for hunter2 at ftp://bob:p@sEcr3t@127.0.0.1/a?X-Amz-Signature=sEcr3t"
    assert Redactor(options).redact_secrets(message) == (
        "[hidden] failed for [hidden] at ftp://[hidden]@127.0.0.1/a?X-Amz-Signature=[hidden]"
    )


def test_redact_secrets_with_azure_container_keeps_it():
    assert Redactor().redact_secrets("abfss://shop@127.0.0.1/in") == "abfss://shop@127.0.0.1/in"


def test_redact_secrets_with_variables_in_paths_shows_names_and_keeps_run_id(tmp_path, monkeypatch):
    monkeypatch.setenv("ZONE", "1")
    text = """
        input = "${DATA}/${ZONE}/day=${DAY}/*.${KIND}"
        output = "${DATA}/out"
        run_id = "${DAY}"
        id = "parquet"
    """
    job = load_job_text(tmp_path, text, DATA="file:///a b/c/", DAY="2027-01-02", KIND="parquet")
    assert job.redactor.redact_secrets(
        "1 of 5 files in /a%20b/c/1/day=2027-01-02 and /a b/c/out"
    ) == ("1 of 5 files in ${DATA}/${ZONE}/day=2027-01-02 and ${DATA}/out")
    stored_options = job.redactor.redact_options()
    assert stored_options["input"] == "${DATA}/${ZONE}/day=2027-01-02/*.${KIND}"
    assert [stored_options[key] for key in ("run_id", "id", "assignments_format")] == [
        "2027-01-02",
        "parquet",
        "parquet",
    ]
    assert "a b" not in str(stored_options)


def test_redact_options_with_variable_in_distance_table_stores_only_its_name(tmp_path):
    text = """
        input = "in.csv"
        output = "out"
        algorithm = "kmedoids"
        id = "id"
        distance_table = "${DATA}/routes.csv"
    """
    job = load_job_text(tmp_path, text, DATA=f"/{SECRET}")
    assert job.redactor.redact_options()["distance_table"] == "${DATA}/routes.csv"


def test_main_with_usage_errors_prints_no_secret(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "in", "out", URLS[0]])
    with pytest.raises(InputError, match=r"--output-table \$\{NAME\}"):
        load_job_text(tmp_path, 'input = "in"\noutput = "table:${NAME}"', NAME=SECRET)
    assert "unrecognized arguments: s3a://[hidden]@127.0.0.1/data" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [[*SPARKKM, "predict"], [sys.executable, ROOT / "jobs/predict.py"]]
)
def test_command_with_credentials_in_positionals_shows_none_in_process_list(tmp_path, command):
    """A script stands in for spark-submit, and records the command line of the Python process."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/java").touch(0o755)
    (tmp_path / "bin/spark-submit").touch(0o755)
    (tmp_path / "bin/spark-submit").write_text(
        "#!/bin/sh\ncat /proc/$PPID/cmdline > cmdline || ps -o args= -p $PPID > cmdline\nexit 1\n"
    )
    environment = {"JAVA_HOME": str(tmp_path), "SPARK_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    arguments = [*command, *URLS[:2], "scored"]
    subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    command_line = (tmp_path / "cmdline").read_text()
    assert "scored" in command_line
    assert SECRET not in command_line


def test_fit_with_variable_in_paths_prints_and_stores_only_its_name(run_cli, tmp_path):
    directory = tmp_path / SECRET
    directory.mkdir()
    (tmp_path / "job.toml").write_text(
        'input = "${BASE}/${DIR}/${DAY}.csv"\noutput = "${BASE}/${DIR}/out"\nrun_id = "${DAY}"\n'
    )
    arguments = "fit", "--config", tmp_path / "job.toml", "--k", 2, "--var", f"BASE={tmp_path}"
    arguments += "--var", f"DIR={SECRET}", "--var", "DAY=2027-01-02"
    missing = run_cli(*arguments, "--verbose")
    assert "${BASE}/${DIR}/2027-01-02.csv" in missing.console_text
    (directory / "2027-01-02.csv").write_text("0\n1\n9\n")
    run = run_cli(*arguments, output=directory / "out")
    assert run.summary["run_id"] == "2027-01-02"
    assert SECRET not in missing.console_text + run.console_text
    files = [path for path in run.output_directory.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
