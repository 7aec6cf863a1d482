"""The command leaves the slow imports for the report's rules to a subprocess."""

import subprocess
import sys

import pytest

from sparkkm.core.kernels.threads import count_usable_cpus

SCRIPT = """
import runpy, sys
try:
    runpy.run_module("sparkkm", run_name="__main__")
finally:
    print("imported:", sorted({"sklearn", "sqlglot"} & sys.modules.keys()))
"""


@pytest.mark.long
@pytest.mark.skipif(count_usable_cpus(2) < 2, reason="with one CPU the job imports scikit-learn")
def test_local_fit_reports_rules_without_importing_scikit_learn(tmp_path):
    (tmp_path / "in.csv").write_text("spend\n1\n2\n3\n98\n99\n")
    arguments = ["fit", tmp_path / "in.csv", tmp_path / "out", "--k", "2", "--features", "spend"]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], text=True)
    assert "imported: []" in output
    assert "spend &gt;= 50" in (tmp_path / "out" / "report.html").read_text()
