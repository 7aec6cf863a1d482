"""The features, each with the call that uses it through the library and through a job."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from sklearn import cluster

import sparkkm.sklearn
from benchmarks.features.inputs import FEATURE_COLUMNS, K
from benchmarks.features.interfaces import Job, Library
from benchmarks.harness import SEED, time_process
from sparkkm import BisectingKMeans, GroupedClustering, KMedoids, choose_k

_GOWER = {"distanceMeasure": "gower", "scaling": None}
_GATES = {
    "max_duplicate_share": 0,
    "max_row_change": 0.2,
    "max_population_shift": 0.25,
    "max_moved_share": 0.2,
}


@dataclass(frozen=True)
class Case:
    """A feature's calls. The cases run in order, and may use the results of earlier ones.

    Attributes:
        label: The first cell of the feature's row.
        library: The call through the library, if it has the feature.
        job: The call through a job, if it has the feature.
        engines: Where the calls apply: "local" is without Spark, and "spark" includes Connect.
    """

    label: str
    library: Callable[[Library], object] | None = None
    job: Callable[[Job], object] | None = None
    engines: tuple[str, ...] = ("local", "spark")


def _fit_groups(library: Library) -> None:
    estimator = library.create_estimator(k=4)
    GroupedClustering(estimator=estimator, groupCols=["store"]).fit(library.df)


def _fit_distance_table(library: Library) -> None:
    KMedoids(k=K, idCol="id", distanceTable=library.input.distance_table, seed=SEED).fit(library.df)


def _run_distance_table_job(job: Job) -> None:
    path = job.input.get_path("distances.parquet")
    job.fit(algorithm="kmedoids", id="id", distance_table=path, features=None, scaling=None)


def _transform_with_scores(library: Library) -> None:
    library.transform(library.model.copy().setMembershipCol("member").setAnomalyScoreCol("anomaly"))


def _run_predict_job(job: Job, **options) -> None:
    job.run_command("predict", "predictions", model=job.get_output("live"), **options)


def _run_next_fit(job: Job, run_id: str, **options) -> None:
    job.fit(output="live", previous=job.get_output("live"), id="id", run_id=run_id, **options)


def _run_with_history(job: Job) -> None:
    _run_next_fit(job, "third", history=2)
    job.roll_back("live", "second")


def _import_model(library: Library) -> None:
    sparkkm.import_model(library.input.sklearn_pipeline, library.df)


def _fit_and_predict(estimator, library: Library) -> None:
    estimator.fit(library.input.matrix).predict(library.input.matrix)


def _run_fit_command(job: Job) -> None:
    options = [f"--k={K}", f"--features={','.join(FEATURE_COLUMNS)}", "--scaling=auto"]
    paths = job.input.get_path("rows"), job.get_output("command")
    time_process([sys.executable, "-m", "sparkkm", "fit", *paths, *options, "--overwrite"])


CASES = (
    Case(
        "k-means",
        lambda library: library.model,
        lambda job: job.fit(output="live", id="id", run_id="first"),
    ),
    Case("k-means, in a new process", job=_run_fit_command, engines=("local",)),
    Case("`effort=0`", lambda library: library.fit(effort=0), lambda job: job.fit(effort=0)),
    Case(
        "bisecting",
        lambda library: library.fit(BisectingKMeans),
        lambda job: job.fit(algorithm="bisecting"),
    ),
    Case(
        "k-medoids, Gower",
        lambda library: library.fit(KMedoids, **_GOWER),
        lambda job: job.fit(algorithm="kmedoids", distance="gower", scaling=None),
    ),
    Case("k-medoids, `distanceTable` of 20 sites", _fit_distance_table, _run_distance_table_job),
    Case(
        "`maxSize=0.14`",
        lambda library: library.fit(maxSize=0.14),
        lambda job: job.fit(max_size=0.14),
    ),
    Case("`trim=0.02`", lambda library: library.fit(trim=0.02), lambda job: job.fit(trim=0.02)),
    Case(
        "choosing k from 2 to 8",
        lambda library: choose_k(library.create_estimator(), library.df, range(2, 9)),
        lambda job: job.fit(k="2..8"),
    ),
    Case("groups of 500 rows, k=4", _fit_groups, lambda job: job.fit(k=4, group_by=["store"])),
    Case(
        "`transform`, `predict`", lambda library: library.transform(library.model), _run_predict_job
    ),
    Case(
        "the same with both score columns",
        _transform_with_scores,
        lambda job: _run_predict_job(job, membership_col="member", anomaly_score_col="anomaly"),
    ),
    Case("`explainClusters`", lambda library: library.model.explainClusters(library.df)),
    Case("`render_report`", lambda library: sparkkm.render_report(library.model, library.df)),
    Case("`import_model`, with the rows", _import_model),
    Case(
        "`sparkkm.sklearn.KMeans`, fit and predict",
        lambda library: _fit_and_predict(sparkkm.sklearn.KMeans(K, random_state=SEED), library),
        engines=("local",),
    ),
    Case(
        "scikit-learn's own, `n_init=10`",
        lambda library: _fit_and_predict(cluster.KMeans(K, n_init=10, random_state=SEED), library),
        engines=("local",),
    ),
    Case("CSV input", job=lambda job: job.fit(input=job.input.get_path("rows.csv"))),
    Case(
        "`--where`, `--output-columns`",
        job=lambda job: job.fit(where="cut <> 'Fair'", output_columns=["id"]),
    ),
    Case("`--previous`, with four gates", job=lambda job: _run_next_fit(job, "second", **_GATES)),
    Case("`--previous`, `--history`, then `rollback`", job=_run_with_history),
    Case(
        "update",
        lambda library: library.model.update(library.df),
        lambda job: _run_next_fit(job, "fourth", update=True),
    ),
    Case(
        "`--output-table`", job=lambda job: job.fit(output_table=job.table_name), engines=("spark",)
    ),
)
