"""A stateful property: no sequence of operations changes what a saved model does."""

import pickle
import tempfile
import warnings

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import sparkkm
from sparkkm import BisectingKMeans, BisectingKMeansModel, KMeans, KMedoids

ROW_COUNT = 48
ESTIMATORS = {
    "default": lambda k: KMeans(k=k),
    "auto scaling": lambda k: KMeans(k=k, scaling="auto"),
    "maxSize": lambda k: KMeans(k=k, maxSize=ROW_COUNT // k + 2),
    "balanced": lambda k: KMeans(k=k, balanced=True),
    "capacity": lambda k: KMeans(k=k, capacity=2 * ROW_COUNT // k + 4, demandCol="demand"),
    "balanced medoids": lambda k: KMedoids(k=k, balanced=True),
    "trim": lambda k: KMeans(k=k, trim=0.1),
    "gower medoids": lambda k: KMedoids(k=k, distanceMeasure="gower"),
    "tree": lambda k: BisectingKMeans(k=k, scaling="auto"),
}
SEEDS = st.integers(0, 3)


def make_rows(seed):
    """Return rows with few distinct values, so that tie-breaking decides many assignments."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": range(ROW_COUNT),
            "x": rng.choice([0, 1, 4 + seed], ROW_COUNT),
            "y": rng.choice([0, 2], ROW_COUNT),
            "demand": np.resize([1, 2, 3], ROW_COUNT),
        }
    )


def capture_behavior(model, rows):
    """Return everything that a user can observe of a loaded model."""
    return {
        "scored": model.transform(rows).to_dict("list"),
        "new rows": model.predict([[0.5, 1], [3, 0], [9, 9]]).tolist(),
        "centers": [center.tolist() for center in model.clusterCenters()],
        "names": model.clusterNames,
        "runs": model.runIds,
        "cost": model.computeCost(rows),
        "params": model.explainParams(),
    }


class ModelLifecycle(RuleBasedStateMachine):
    """Applies random operations to a model, and checks it after each one."""

    @initialize(estimator_name=st.sampled_from(list(ESTIMATORS)), k=st.integers(2, 5), seed=SEEDS)
    def fit_model(self, estimator_name, k, seed):
        self.estimator_name = estimator_name
        self.estimator = ESTIMATORS[estimator_name](k).setParams(
            featuresCols=["x", "y"], idCol="id", distanceCol="distance", outlierCol="outlier"
        )
        self.replace_model(self.estimator.fit, make_rows(seed))

    def replace_model(self, fit, rows, *arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sparkkm.FewerClustersWarning)
            self.model = fit(rows, *arguments)
        self.rows = rows
        self.expected_runs = []
        self.expected_sizes = list(self.model.summary.clusterSizes)

    @rule()
    def refit_same_rows(self):
        self.replace_model(self.estimator.refit, self.rows, self.model)

    @rule(seed=SEEDS)
    def refit_new_rows(self, seed):
        self.replace_model(self.estimator.refit, make_rows(seed), self.model)

    @rule(seed=SEEDS)
    def fit_and_align(self, seed):
        previous = self.model
        self.replace_model(lambda rows: self.estimator.fit(rows).alignTo(previous), make_rows(seed))

    @precondition(lambda self: self.estimator_name in ("default", "auto scaling"))
    @rule(run_id=st.sampled_from("abc"), decay=st.sampled_from([0.5, 1]))
    def update_model(self, run_id, decay):
        self.model = self.model.update(self.rows[::3], decay, run_id)
        self.expected_runs = list(dict.fromkeys([*self.expected_runs, run_id]))
        self.expected_sizes = None

    @precondition(lambda self: isinstance(self.model, BisectingKMeansModel))
    @rule()
    def cut_tree(self):
        k = max(len(self.model.clusterIds) - 1, 1)
        self.model = self.model.cut(k)
        assert self.model.clusterIds == list(range(k))
        self.expected_sizes = None

    @rule()
    def rename_cluster(self):
        self.model = self.model.withNames({self.model.clusterIds[-1]: "Last"})

    @rule()
    def continue_with_loaded_model(self):
        self.model = self.save_and_load()

    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory:
            self.model.save(directory)
            return sparkkm.load(directory)

    @invariant()
    def check_round_trips(self):
        expected = capture_behavior(self.model, self.rows)
        assert capture_behavior(self.save_and_load(), self.rows) == expected
        assert capture_behavior(pickle.loads(pickle.dumps(self.model)), self.rows) == expected
        assert self.model.runIds == self.expected_runs

    @invariant()
    def check_sizes_and_constraints(self):
        clusters = self.model.transform(self.rows).groupby("prediction")["demand"]
        sizes = clusters.size().reindex(self.model.clusterIds, fill_value=0)
        assert sizes.sum() == ROW_COUNT
        assert self.expected_sizes in (None, sizes.tolist())
        if self.estimator_name == "maxSize":
            assert sizes.max() <= self.estimator.getMaxSize()
        if self.estimator_name.startswith("balanced"):
            assert sizes.max() - sizes.min() <= 1
        if self.estimator_name == "capacity":
            assert clusters.sum().max() <= self.estimator.getCapacity()


TestModelLifecycle = ModelLifecycle.TestCase
TestModelLifecycle.settings = settings(
    max_examples=3 * settings().max_examples, stateful_step_count=6
)


def test_load_after_refit_with_tied_rows_keeps_max_size(tmp_path):
    rows = pd.DataFrame({"id": range(90), "x": [0, 1, 4] * 30})
    estimator = KMeans(k=5, featuresCols=["x"], idCol="id", maxSize=20)
    model = estimator.refit(rows, estimator.fit(rows))
    model.save(tmp_path)
    predictions = sparkkm.load(tmp_path).predict(rows)
    assert predictions.tolist() == model.predict(rows).tolist()
    assert np.bincount(predictions).max() <= 20
