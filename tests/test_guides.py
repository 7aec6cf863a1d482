"""Each guide runs from its first block to its last, in a directory that looks like a clone."""

import io
import re
import shlex
import subprocess
from contextlib import redirect_stdout

import pytest

from sparkkm.etl.cli import main
from tests.helpers import ROOT

pytestmark = pytest.mark.long


def run_shell_block(block):
    """Run the sparkkm lines of `block` on the shared session, and the other lines in a shell."""
    block = re.sub(r"\necho \$\?  # (\d)", r" exits \1", block.replace("\\\n", ""))
    for line in block.splitlines():
        if not line.startswith("sparkkm "):
            subprocess.run(line, shell=True, check=True)
            continue
        command, _, redirect_path = line.partition(" > ")
        command, _, code = command.partition(" exits ")
        with redirect_stdout(io.TextIOWrapper(stdout := io.BytesIO(), write_through=True)):
            assert main(shlex.split(command)[1:]) == int(code or 0)
            assert not redirect_path or stdout.getvalue().startswith(b"SELECT")


@pytest.mark.parametrize("guide", ["segments", "depots", "embeddings"])
def test_guide_in_clean_directory_runs_and_writes_image(spark, tmp_path, monkeypatch, guide):
    for directory in ("conf", "examples"):
        (tmp_path / directory).symlink_to(ROOT / directory)
    (tmp_path / "out").mkdir()
    page = (ROOT / f"docs/guides/{guide}.md").read_text()
    namespace = {}
    # The shared JVM has its own working directory.
    page = re.sub(r"(?<![\w/])(out|examples)/", rf"{tmp_path}/\1/", page)
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(compile(code, guide, "exec"), namespace)
        elif language == "toml":
            assert code in (ROOT / f"conf/{guide}.toml").read_text()
        else:
            run_shell_block(code)
    assert (tmp_path / f"out/{guide}.png").read_bytes().startswith(b"\x89PNG")
