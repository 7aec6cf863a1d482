"""The manual's examples run, and its tables name every Param."""

import re
import shlex

import pytest

from sparkkm.etl.cli import main
from sparkkm.etl.config import load_job_config
from sparkkm.params import PARAM_DEFINITIONS
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code_blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_python_examples_in_page_run(spark, page):
    code = "\n".join(extract_code_blocks(page, "python")).replace(
        '"examples/', f'"{ROOT}/examples/'
    )
    exec(compile(code, str(page), "exec"), {"spark": spark})


def test_readme_commands_exit_with_zero(tmp_path):
    lines = "".join(extract_code_blocks(ROOT / "README.md", "sh")).replace("\\\n", "").splitlines()
    commands = [
        line.replace("examples/", f"{ROOT}/examples/").replace("out/", f"{tmp_path}/")
        for line in lines
    ]
    assert [
        main([*shlex.split(command)[1:], "--engine", "local"])
        for command in commands
        if command.startswith("sparkkm")
    ] == [0, 0]
    assert (tmp_path / "scored" / "_SUCCESS").exists()


def test_job_file_example_loads(tmp_path):
    [text] = extract_code_blocks(ROOT / "docs/etl.md", "toml")
    (tmp_path / "job.toml").write_text(text)
    job = load_job_config("fit", {}, str(tmp_path / "job.toml"), {"DB_PASSWORD": "secret"})
    assert (job.source_option["password"], job.spark) == (
        "secret",
        {"spark.jars": "postgresql.jar"},
    )


def test_library_page_names_every_param():
    page = (ROOT / "docs/library.md").read_text()
    assert [
        name
        for definitions in PARAM_DEFINITIONS.values()
        for name in definitions
        if f"`{name}`" not in page
    ] == []


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/guides/*.md"))], ids=lambda page: page.name
)
def test_links_in_page_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", linked_page.read_text(errors="replace"))
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
