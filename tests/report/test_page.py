"""Tests of the content of the report, from the job and from `render_report`."""

import html
import re

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from sklearn.metrics.pairwise import haversine_distances

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids, render_report
from sparkkm.report.formatting import format_percentage
from sparkkm.report.row_labels import RowLabels
from tests.helpers import ROOT, make_blobs, make_frame, make_vector_frame

PENGUINS = pd.read_csv(ROOT / "examples/penguins.csv")
PENGUIN_FEATURES = ["bill_length_mm", "flipper_length_mm", "body_mass_g"]


@pytest.fixture
def run_fit(tmp_path):
    """Run a fit job on an Arrow table, and return its report."""

    def run_job(table, **options):
        pq.write_table(table, tmp_path / "in.parquet")
        paths = {"input": str(tmp_path / "in.parquet"), "output": str(tmp_path / "out")}
        sparkkm.run_job("fit", engine="local", **paths, **options)
        return (tmp_path / "out/report.html").read_text("utf-8")

    return run_job


def to_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def read_paragraph(report, paragraph_id):
    return to_text(re.search(f'id="{paragraph_id}">(.*?)</p>', report, re.DOTALL)[1])


def read_table(report, table_id):
    """Return the text of a table's cells, by their headings. Subheadings are left out."""
    markup = re.search(f'id="{table_id}">(.*?)</table>', report, re.DOTALL)[1]
    header, *rows = (
        [to_text(cell) for cell in re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row, re.DOTALL)]
        for row in markup.split("<tr>")[1:]
    )
    return pd.DataFrame([row for row in rows if len(row) == len(header)], columns=header)


def read_integers(cells):
    return [int(cell.replace(",", "")) for cell in cells]


def fit_penguins(**params):
    params = {"k": 3, "scaling": "standard", "handleInvalid": "keep", **params}
    return KMeans(featuresCols=PENGUIN_FEATURES, **params).fit(PENGUINS)


@pytest.mark.parametrize(("algorithm", "invalid"), [("kmeans", "impute"), ("kmedoids", "keep")])
def test_render_report_with_loaded_model_equals_report_of_job(
    run_fit, tmp_path, algorithm, invalid
):
    rows = PENGUINS.assign(tag=[f"bird {index}" for index in range(len(PENGUINS))])
    options = {"describe": ["species"], "label": "tag"}
    job_report = run_fit(
        pa.table(rows),
        k=3,
        features=PENGUIN_FEATURES,
        algorithm=algorithm,
        invalid=invalid,
        scaling="auto",
        **options,
    )
    report = render_report(sparkkm.load(tmp_path / "out"), rows, **options)

    def get_body(page):
        return page[page.index('id="summary"') : page.index("<h2>Parameters")]

    assert get_body(report) == get_body(job_report)
    assert all(f'id="{name}"' in report for name in ("rules", "ranking", "extreme-rows"))


def test_render_report_with_other_rows_counts_those_rows():
    model = fit_penguins(trim=0.1, outlierCol="outlier")
    rows = PENGUINS[PENGUINS["species"] == "Adelie"]
    report = render_report(model, rows)
    predictions = model.transform(rows).dropna(subset="prediction")
    labels = predictions["prediction"].to_numpy(int)
    table = read_table(report, "clusters")
    assert read_integers(table["Rows"]) == np.bincount(labels, minlength=3).tolist()
    assert 0 in read_integers(table["Rows"])
    trimmed_counts = np.bincount(labels[predictions["outlier"].to_numpy(bool)], minlength=3)
    assert read_integers(table["Trimmed rows"]) == trimmed_counts.tolist()
    assert f"{trimmed_counts.sum()} rows (" in read_paragraph(report, "summary")
    assert read_paragraph(report, "invalid").startswith("1 invalid row (0.7% of the input)")


def test_summary_with_few_evenly_spaced_rows_gives_no_verdict():
    rows = make_vector_frame(np.arange(8))
    summary = read_paragraph(render_report(KMeans().fit(rows), rows), "summary")
    assert summary.startswith("There are too few rows to tell the clusters from chance")


def test_rules_run_as_sql_have_stated_precision_and_recall():
    model = fit_penguins()
    rules = read_table(render_report(model, PENGUINS), "rules")
    predictions = duckdb.from_df(model.transform(PENGUINS))
    assert rules["Id"].tolist() == ["0", "1", "2"]
    for rule, size in zip(rules.itertuples(), model.summary.clusterSizes, strict=True):
        matches = predictions.filter(rule.Rule)
        member_count = len(matches.filter(f"prediction = {rule.Id}"))
        assert rule.Precision == format_percentage(member_count / len(matches))
        assert rule.Recall == format_percentage(member_count / size)


def test_profile_has_described_columns_first_then_features_by_rank():
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 2
    rows = pd.DataFrame({"noise": rng.random(200), "weak": groups * 10, "strong": groups * 30})
    rows = rows.assign(z=groups, a=groups, constant=1)
    model = KMeans(featuresCols=["noise", "weak", "a", "constant", "strong"]).fit(rows)
    report = render_report(model, rows, ["z", "a"])
    assert read_table(report, "profile")["Column"].tolist() == ["z", "a", "strong", "weak", "noise"]
    assert "at most one value: constant." in read_paragraph(report, "profile-note")
    ranking = read_table(report, "ranking").to_numpy().tolist()
    assert ranking[:2] == [["strong", "90%"], ["weak", "10%"]]
    assert [name for name, _ in ranking[2:]] == ["a", "noise", "constant"]


def test_profile_with_too_many_features_names_those_that_it_omits(monkeypatch):
    monkeypatch.setattr("sparkkm.report.columns._MAX_PROFILED_FEATURE_COLUMNS", 2)
    rows = pd.DataFrame(
        {name: [0, scale] * 5 for name, scale in zip("abcd", (2, 4, 1, 3), strict=True)}
    )
    report = render_report(KMeans(featuresCols=list("abcd")).fit(rows), rows)
    assert read_table(report, "profile")["Column"].tolist() == ["b", "d"]
    assert "ranking lowest: a, c." in read_paragraph(report, "profile-note")


def test_profile_with_rare_categories_sums_them_in_one_row():
    towns = [f"t{index % 10}" for index in range(100)] + ["t0"] * 100
    rows = pd.DataFrame({"x": [0] * 100 + [9] * 100, "a=b": towns})
    report = render_report(KMeans(featuresCols=["x"]).fit(rows), rows, ["a=b"])
    profile = read_table(report, "profile").set_index("Column")
    assert profile.loc["a=b: 4 other values"].tolist() == ["20%", "40%", "0%"]
    assert len(profile) == 6 + 1 + 1


def test_report_with_described_columns_formats_each_by_its_type(run_fit):
    rows = pd.DataFrame(
        {
            "x": [1, 9] * 11,
            "born": [1969, 1991] * 10 + [None] * 2,
            "member": [0, 1] * 11,
            "joined": pd.to_datetime(["2020-01-01", "2021-06-01"] * 11),
            "region": ["north", "south"] * 11,
            "secret": "private",
        }
    )
    described = ["born", "member", "joined", "region"]
    report = run_fit(pa.table(rows), k=2, features=["x"], describe=described)
    for expected in (">1969<", ">1980<", ">50%<", ">2021-06-01<", "region=north", "low x"):
        assert expected in report
    assert "They are stable" in report
    assert "secret" not in report
    assert "private" not in report


@pytest.mark.parametrize("seed", range(3))
def test_extreme_rows_with_random_rows_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    names = [f"r{index:03}" if index % 5 else rng.choice([" ", None]) for index in range(120)]
    rows = make_vector_frame(rng.integers(6, size=(120, 2)), name=names)
    model = KMeans(k=3, distanceCol="distance", seed=seed).fit(rows)
    table = read_table(render_report(model, rows, label="name"), "clusters")
    named = model.transform(rows)[[bool(name and name.strip()) for name in names]]
    for heading, is_ascending in (("Nearest the center", True), ("Farthest from it", False)):
        ordered = named.sort_values(["distance", "name"], ascending=[is_ascending, True])
        expected = ordered.groupby("prediction")["name"].agg(lambda texts: " · ".join(texts[:3]))
        assert table[heading].tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_row_labels_in_any_batches_equal_those_of_one_batch(seed):
    rng = np.random.default_rng(seed)
    columns = rng.integers(5, size=200), rng.integers(9, size=200) / 2, rng.permutation(200)
    batch = pa.record_batch([*columns[:2], columns[2].astype(str)], ["id", "distance", "label"])
    expected, first, second = RowLabels({}), RowLabels({}), RowLabels({})
    expected.add_rows(*batch.columns, None)
    for start in range(0, 200, 5):
        (first if start % 2 else second).add_rows(*batch[start : start + 5].columns, None)
    assert first.merge(second).top_rows == expected.top_rows


def test_report_of_depots_counts_unserved_and_diverted_rows():
    towns = pd.read_csv(ROOT / "examples/towns.csv").iloc[:120]
    model = KMedoids(
        k=4,
        featuresCols=["lat", "lon"],
        distanceMeasure="haversine",
        idCol="town_id",
        weightCol="population",
        capacity=towns["population"].sum() / 3.7,
        maxDistance=200,
        effort=0,
    ).fit(towns)
    report = render_report(model, towns, label="town")
    labels = model.transform(towns)["prediction"].to_numpy()
    depots = towns.set_index("town_id").loc[model.medoidIds]
    coordinates = [np.radians(table[["lat", "lon"]].to_numpy()) for table in (towns, depots)]
    distances = 6371.0088 * haversine_distances(*coordinates)
    is_unserved = distances[np.arange(120), labels] > 200
    is_diverted = labels != distances.argmin(axis=1)
    assert is_unserved.any()
    assert is_diverted.any()
    table = read_table(report, "clusters")
    assert table["Depot"].tolist() == depots["town"].tolist()
    for heading, values in (
        ("Unserved rows", is_unserved),
        ("Diverted rows", is_diverted),
        ("Load (population)", towns["population"]),
    ):
        assert read_integers(table[heading]) == np.bincount(labels, values).tolist()
    assert f"{is_diverted.sum()} rows are not sent" in read_paragraph(report, "summary")


def test_report_of_distance_table_with_missing_pairs_measures_served_rows_without_unit():
    names = ["a", "b", "c", "island"]
    minutes = [[0, 4, 9], [4, 0, 2], [9, 2, 0], [np.nan] * 3]
    table = pd.DataFrame(minutes, names, names[:3])
    rows = pd.DataFrame({"town": names})
    model = KMedoids(k=1, idCol="town", distanceTable=table, maxDistance=5).fit(rows)
    report = render_report(model, rows)
    assert read_paragraph(report, "summary") == (
        "The mean distance of the served rows is 2, and the maximum 4. 1 row (25% of all) is "
        "unserved, being farther than 5 from its depot."
    )
    assert read_table(report, "clusters").to_numpy().tolist() == [["0", "b", "4", "2", "4", "1"]]
    assert not any(text in report for text in ("<img", 'id="profile"', 'id="ranking"'))


def test_report_of_distance_table_counts_diverted_unserved_row_but_no_unchosen_site():
    minutes = {"near": [1, 2, 50], "far": [40, 30, 3], "unused": [99, 99, 99]}
    table = pd.DataFrame(minutes, ["a", "b", "c"])
    rows = pd.DataFrame({"town": ["a", "b", "c", *minutes], "parcels": [3, 2, 1, 0, 0, 0]})
    estimator = KMedoids(k=2, idCol="town", weightCol="parcels", distanceTable=table, effort=0)
    estimator.setParams(capacity=3, maxDistance=10, fixedIds=["near", "far"])
    report = render_report(estimator.fit(rows), rows)
    clusters = read_table(report, "clusters").set_index("Depot").loc[["near", "far"]]
    columns = ["Max distance", "Unserved rows", "Diverted rows"]
    assert clusters[columns].to_numpy().tolist() == [["1", "0", "0"], ["3", "1", "1"]]


def test_report_of_sparse_rows_with_unseen_features_counts_them_all():
    def make_rows(*features):
        return make_frame(features=[Vectors.sparse(100, [0, index], [1, 5]) for index in features])

    model = KMeans().fit(make_rows(1, 1, 2, 2))
    report = render_report(model, make_rows(1, 2, 2, 50, 60))
    assert sum(read_integers(read_table(report, "clusters")["Rows"])) == 5
    assert "no rules, profile or ranking" in read_paragraph(report, "vector-note")


@pytest.mark.parametrize("estimator_type", [KMeans, BisectingKMeans, KMedoids])
@pytest.mark.parametrize("k", [1, 3])
def test_render_report_with_matrix_or_one_row_lists_every_cluster(estimator_type, k):
    matrix = make_blobs(60, 3, features=3)
    model = estimator_type(k=k).fit(matrix)
    for rows in (matrix, matrix[:1]):
        sizes = read_integers(read_table(render_report(model, rows), "clusters")["Rows"])
        assert sizes == np.bincount(model.predict(rows), minlength=k).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"describe": ["specis"]}, "no column 'specis'"),
        ({"label": "nam"}, "no column 'nam'"),
        ({"label": "features"}, "label is 'features', a column of type"),
        ({"label": ["species", "species"]}, "label"),
    ],
)
def test_render_report_with_unusable_column_raises_input_error(arguments, message):
    rows = make_vector_frame([0, 1], species=["a", "b"])
    with pytest.raises(InputError, match=message):
        render_report(KMeans().fit(rows), rows, **arguments)


def test_render_report_with_grouped_model_raises_input_error():
    rows = make_vector_frame([0, 1, 2, 3], store=list("aabb"))
    model = sparkkm.GroupedClustering(estimator=KMeans(), groupCols=["store"]).fit(rows)
    with pytest.raises(InputError, match=r"Pass model.getModel\(key\)"):
        render_report(model, rows)


@pytest.mark.portable
def test_render_report_on_spark_equals_report_on_pandas(spark, passes_on_executors):
    rows = pd.DataFrame(make_blobs(90, 3).round(1), columns=["x", "y"])
    rows = rows.assign(
        id=range(90), town=[f"t{index}" for index in range(90)], kind=["a", "b"] * 45
    )
    params = {"idCol": "id", "maxSize": 31, "maxDistance": 2.0, "handleInvalid": "impute"}
    model = KMedoids(k=3, featuresCols=["x", "y"], effort=0, **params).fit(rows)
    reports = [
        render_report(model, table, ["kind"], "town").partition('id="summary"')[2]
        for table in (rows, spark.createDataFrame(rows).repartition(2))
    ]
    assert reports[0] == reports[1]
    assert set(read_table(reports[1], "clusters")["Name"]) == {
        f"t{index}" for index in model.medoidIds
    }


@pytest.mark.parametrize(("k", "feature_count"), [(1000, 3), (5, 1000)])
@pytest.mark.long
def test_report_with_many_clusters_or_features_is_under_2_megabytes(run_fit, k, feature_count):
    rows = pd.DataFrame(make_blobs(1500, 5, feature_count)).add_prefix("feature_")
    report = run_fit(pa.table(rows), k=k, algorithm="bisecting", features="*")
    assert len(read_table(report, "clusters")) == k
    assert len(read_table(report, "ranking")) == feature_count
    assert len(report.encode()) < 2_000_000


def test_render_report_without_ids_names_only_medoids_whose_row_has_label():
    rows = pd.DataFrame({"x": [0, 1, 2, 10, 11, 12], "who": list("abcdef")})
    model = KMedoids(featuresCols=["x"]).fit(rows)
    for other_rows in (rows.drop(1), rows.replace("b", " ")):
        table = read_table(render_report(model, other_rows, label="who"), "clusters")
        assert sorted(table["Name"]) == ["e", "low x"]


def test_summary_with_cluster_without_rows_does_not_call_it_stable():
    rows = make_vector_frame(np.repeat([0, 20, 40], 30))
    summary = read_paragraph(render_report(KMeans(k=3).fit(rows), rows[:60]), "summary")
    assert summary.endswith("2 of the 3 are stable, and there are too few rows to measure 1.")
