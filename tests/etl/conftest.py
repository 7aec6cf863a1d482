"""Fixtures that run the `sparkkm` command, or only its readers.

A test runs on the local engine, unless it takes the `spark` fixture. With the marker
`both_engines` it runs on each. `pytest --all-on-spark` runs every test on Spark.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sparkkm.etl.cli import main
from sparkkm.etl.config import load_job_config
from sparkkm.etl.engines.local import LocalEngine
from sparkkm.etl.readers.columns import select_feature_columns
from sparkkm.etl.readers.input_table import read_input_table
from sparkkm.etl.readers.read_errors import translate_read_errors
from sparkkm.etl.readers.text.parsing import parse_columns
from sparkkm.etl.readers.text.planning import TrainingSchema


@dataclass
class CommandResult:
    """The outcome of one command. Its properties assert that the command succeeded."""

    exit_code: int
    console_text: str
    output_directory: Path

    @property
    def summary(self):
        assert self.exit_code == 0, self.console_text
        return json.loads((self.output_directory / "summary.json").read_text())

    @property
    def assignments(self):
        assert self.exit_code == 0, self.console_text
        return pq.read_table(self.output_directory / "assignments").to_pydict()


def write_content(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines"):
        metafunc.parametrize("engine_name", ["local", "spark"], indirect=True)


@pytest.fixture
def engine_name(request):
    """The value of --engine for this test. For "spark", the shared session is running."""
    needs_spark = "spark" in request.fixturenames or request.config.getoption("--all-on-spark")
    name = getattr(request, "param", "spark" if needs_spark else "local")
    if name == "spark":
        request.getfixturevalue("spark")
    return name


@pytest.fixture
def engine(request, engine_name):
    """The Engine of `engine_name`."""
    if engine_name == "local":
        return LocalEngine()
    from sparkkm.etl.engines.spark.engine import SparkEngine

    return SparkEngine(request.getfixturevalue("spark"))


@pytest.fixture
def run_cli(engine_name, capsys):
    """Run the command in this process. `output` is where the result's properties look."""

    def run_command(*arguments, output=None):
        texts = [str(argument) for argument in arguments]
        if texts[:1] in (["fit"], ["predict"], ["runs"], ["rollback"]) and "--engine" not in texts:
            texts[1:1] = ["--engine", engine_name]
        exit_code = main(texts)
        return CommandResult(exit_code, "".join(capsys.readouterr()), output)

    return run_command


@pytest.fixture
def run_fit(run_cli, tmp_path):
    """Run `sparkkm fit` on a Path, or on a file's text or bytes, by default into tmp_path/out."""

    def run_command(source, *flags, name="in.csv", output=None):
        if not isinstance(source, Path):
            write_content(tmp_path / name, source)
            source = tmp_path / name
        output = output or tmp_path / "out"
        return run_cli("fit", source, output, *flags, output=output)

    return run_command


@pytest.fixture
def read_rows(engine, tmp_path):
    """Return the parsed rows of tmp_path/`name`, after writing `content` there unless it is None.

    This is faster than a whole job.
    """

    def read_input(content, features="x,y", name="in.csv", **flags):
        if content is not None:
            write_content(tmp_path / name, content)
        flags = {"input": str(tmp_path / name), "output": "-", "k": "2", **flags}
        job = load_job_config("fit", flags | ({"features": features} if features else {}), None, {})
        with translate_read_errors(job.input), ExitStack() as cleanup:
            table = read_input_table(engine, job, cleanup)
            kinds = dict.fromkeys(select_feature_columns(table, job))
            strict_columns = () if job.invalid else kinds
            parsed = parse_columns(table, kinds, job, strict_columns, False, TrainingSchema())
            partitions = parsed.rows.map_partitions(list)
        return [
            row
            for batches in partitions
            for batch in batches
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
        ]

    return read_input
