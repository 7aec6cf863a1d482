"""Tests of the report in a real browser: its layout, its script and its frame in a notebook."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

from sparkkm import KMeans, render_report, run_job
from tests.helpers import ROOT, make_blobs

CHROME_ARGUMENTS = [
    "--headless",
    "--disable-gpu",
    "--window-size=1200,800",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("requires chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for argument in CHROME_ARGUMENTS:
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
        yield chrome


@pytest.fixture
def open_page(browser, tmp_path):
    """Load HTML in the browser, and return a function that evaluates a JavaScript expression."""

    def open_html(text):
        path = tmp_path / "page.html"
        path.write_text(text, "utf-8")
        browser.get(path.as_uri())
        return lambda expression: browser.execute_script(f"return {expression}")

    return open_html


@pytest.fixture(scope="module")
def many_clusters():
    """A model of 300 named clusters whose sizes have 1 to 4 digits, and its report."""
    sizes = np.append(np.arange(299) % 12 + 1, 1200)
    values = np.repeat(np.arange(300.0), sizes)
    rows = pd.DataFrame({"features": list(values[:, None])})
    model = KMeans(initialCenters=np.arange(300.0)[:, None].tolist()).fit(rows)
    model = model.withNames({index: f"Topic {index * 7 % 300}" for index in range(300)})
    return model, render_report(model, rows)


def read_visible_cells(evaluate_script, column_index):
    rows = "[...document.querySelector('#clusters').tBodies[0].rows]"
    visible_rows = f"{rows}.filter(row => row.offsetHeight)"
    return evaluate_script(f"{visible_rows}.map(row => row.cells[{column_index}].textContent)")


def test_report_of_demo_renders_without_external_resources(open_page, tmp_path):
    paths = {"input": str(ROOT / "examples/penguins.csv"), "output": str(tmp_path / "out")}
    summary = run_job("fit", ROOT / "conf/penguins.toml", engine="local", **paths)
    assert summary["sizes"] == [132, 123, 87]
    evaluate_script = open_page((tmp_path / "out/report.html").read_text("utf-8"))
    assert evaluate_script("document.querySelector('h1').innerText") == "3 clusters in 342 rows"
    assert "2 invalid rows" in evaluate_script("document.querySelector('#invalid').innerText")
    profile = evaluate_script("document.querySelector('#profile').innerText")
    assert "species=Gentoo 36% 0% 100% 0%" in " ".join(profile.split())
    assert evaluate_script("[...document.images].map(image => image.naturalWidth > 500)") == [True]
    assert evaluate_script("performance.getEntriesByType('resource').length") == 0


def test_report_with_long_names_and_numbers_fits_1200_pixels(open_page):
    names = [f"{'quarterly_revenue_' * 4}{index}" for index in range(4)]
    rows = pd.DataFrame(make_blobs(300, 14, features=4) * 1e9, columns=names)
    rows["day"] = pd.date_range("2020-01-01", periods=300)
    rows["title"] = "W" * 300
    model = KMeans(k=14, featuresCols=names, effort=0).fit(rows).withNames({0: "M" * 300})
    evaluate_script = open_page(render_report(model, rows, ["day", "title"], label="title"))
    assert evaluate_script("window.innerWidth") <= 1200
    boxes = "[...document.querySelectorAll('html, .scroll')]"
    assert set(evaluate_script(f"{boxes}.map(box => box.scrollWidth - box.clientWidth)")) == {0}
    assert evaluate_script("document.querySelectorAll('.profile .dot').length") == 14


def test_cluster_table_on_header_click_sorts_by_value(browser, open_page, many_clusters):
    model, report = many_clusters
    evaluate_script = open_page(report)

    def click_header(text):
        browser.find_element("xpath", f"//table[@id='clusters']//button[.='{text}']").click()

    sizes = [f"{size:,}" for size in sorted(model.summary.clusterSizes)]
    click_header("Rows")
    assert read_visible_cells(evaluate_script, 2) == sizes[::-1]
    click_header("Rows")
    assert read_visible_cells(evaluate_script, 2) == sizes
    click_header("Name")
    assert read_visible_cells(evaluate_script, 1) == [f"Topic {index}" for index in range(300)]
    click_header("Id")
    assert read_visible_cells(evaluate_script, 0) == [str(index) for index in range(300)]


def test_cluster_table_on_search_shows_rows_with_every_word(browser, open_page, many_clusters):
    model, report = many_clusters
    evaluate_script = open_page(report)
    search_box = browser.find_element("css selector", ".search input")
    search_box.send_keys("1,200 tOPIC")
    largest_id = int(np.argmax(model.summary.clusterSizes))
    assert read_visible_cells(evaluate_script, 1) == [model.clusterNames[largest_id]]
    assert browser.find_element("css selector", ".search output").text.startswith("1 of 300")
    search_box.send_keys(" .*")
    assert read_visible_cells(evaluate_script, 1) == []
    search_box.send_keys("\b" * 14)
    assert len(read_visible_cells(evaluate_script, 1)) == 300


def test_report_with_markup_in_every_text_shows_it_as_text(browser, open_page):
    markup = "</td>'\"><i id=m>$x^$"
    rows = pd.DataFrame({markup: [0, 1, 10, 11], "kind": [markup, markup, "b", "b"]})
    model = KMeans(featuresCols=[markup, "kind"], scaling="auto").fit(rows).withNames({0: markup})
    evaluate_script = open_page(render_report(model, rows, ["kind"], label="kind"))
    browser.find_element("css selector", "#clusters button").click()
    assert evaluate_script("document.querySelectorAll('i').length") == 0
    for table_id in ("clusters", "rules", "profile", "ranking", "extreme-rows"):
        assert markup in evaluate_script(f"document.getElementById('{table_id}').textContent")


def test_report_with_second_script_runs_only_its_own(open_page, many_clusters):
    script = "<script>document.title = 'changed'</script>"
    evaluate_script = open_page(many_clusters[1].replace("</body>", script + "</body>"))
    assert evaluate_script("document.title") == "300 clusters"
    assert evaluate_script("document.querySelectorAll('.search').length") == 1


def test_report_in_notebook_is_searchable_and_leaves_page_unchanged(
    browser, open_page, many_clusters
):
    host_table = "<table class='sortable'><thead><tr><th>a<tbody><tr><td>1</table>"
    host_page = f"<!DOCTYPE html><meta charset='utf-8'>{host_table}"
    evaluate_script = open_page(host_page + many_clusters[1]._repr_html_())
    assert evaluate_script("getComputedStyle(document.body).maxWidth") == "none"
    assert evaluate_script("document.querySelectorAll('button, style, script').length") == 0
    assert evaluate_script("document.querySelector('iframe').contentDocument") is None
    browser.switch_to.frame(0)
    browser.find_element("css selector", ".search input").send_keys("1,200")
    assert len(read_visible_cells(evaluate_script, 1)) == 1
