"""KMedoids with `distanceTable`: layouts, optimality, missing pairs, errors and persistence."""

import pickle
import shutil
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import InputError, KMedoids
from sparkkm.core.constraints.fit import ConstrainedFitTuning
from sparkkm.core.persistence.store import ArrowStore
from sparkkm.errors import InfeasibleError
from tests.distance_tables import Problem, make_problem, solve_exactly
from tests.helpers import get_centers, get_column, load_four_groups

# From the index to the columns. "c" is cheap to reach, and "a" is cheap to leave.
ONE_WAY = pd.DataFrame([[0, 1, 1], [9, 0, 2], [9, 8, 0]], list("abc"), list("abc"))
TOWNS = pd.DataFrame({"id": list("abc")})


@pytest.fixture(autouse=True)
def shorten_searches(set_tuning):
    """Limit each constrained search to a fraction of a second of estimated time."""
    set_tuning(ConstrainedFitTuning(max_budget_seconds=0.5))


def create_estimator(table, k=1, **params):
    return KMedoids(k=k, idCol="id", distanceTable=table, distanceCol="distance", **params)


def fit_problem(problem, k, **params):
    return create_estimator(problem.table, k, weightCol="weight", **params).fit(problem.rows)


def compute_costs(problem):
    return problem.table.to_numpy() * problem.rows[["weight"]].to_numpy()


def make_depot_problem(seed, missing_fraction=0.0):
    """Return 6 sites of weight 0, and a table that has only the 18 other rows as origins."""
    rows, table = make_problem(seed, 24, 6, is_spatial=True, missing_fraction=missing_fraction)
    rows.loc[:5, ["weight", "demand"]] = 0
    return Problem(rows, table.iloc[6:])


def test_fit_with_asymmetric_table_costs_origin_to_site():
    model = create_estimator(ONE_WAY).fit(TOWNS)
    assert model.medoidIds == ["c"]
    assert model.clusterNames == {0: "c"}
    assert get_column(model.transform(TOWNS), "distance") == [1, 2, 0]
    assert create_estimator(ONE_WAY.T).fit(TOWNS).medoidIds == ["a"]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(1, 4), st.sampled_from([0, 0.3, 0.6]))
def test_fit_with_random_table_matches_brute_force(seed, k, missing_fraction):
    problem = make_problem(seed, 14, 9, missing_fraction=missing_fraction)
    costs = np.nan_to_num(compute_costs(problem), nan=np.inf, posinf=np.inf)
    optimum = min(costs[:, sites].min(axis=1).sum() for sites in combinations(range(9), k))
    if optimum == np.inf:
        with pytest.raises(InputError, match="no distance"):
            fit_problem(problem, k)
        return
    model = fit_problem(problem, k)
    scored = model.transform(problem.rows)
    assert model.summary.trainingCost == pytest.approx(optimum)
    assert scored["distance"].tolist() == problem.look_up_distances(model, scored).tolist()


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("has_site_capacities", [False, True])
def test_fit_with_capacities_matches_milp(missing_fraction, has_site_capacities):
    problem = make_problem(1, 18, 8, missing_fraction=missing_fraction)
    rows = problem.rows
    factors = np.linspace(0.8, 1.4, 18)[np.arange(18) * 5 % 18] if has_site_capacities else 1.1
    rows["capacity"] = factors * rows["demand"].sum() / 3
    model = fit_problem(problem, 3, demandCol="demand", capacityCol="capacity")
    scored = model.transform(rows)
    optimum = solve_exactly(compute_costs(problem), 3, rows["demand"], rows["capacity"][:8])
    assert problem.look_up_distances(model, scored) @ rows["weight"] == pytest.approx(optimum)
    capacities = rows.set_index("id")["capacity"][model.medoidIds].to_numpy()
    assert (np.bincount(scored["prediction"], rows["demand"]) <= capacities).all()


def test_fit_with_sites_that_are_not_origins_matches_milp():
    problem = make_depot_problem(0, missing_fraction=0.2)
    customers = problem.rows[6:]
    capacity = customers["demand"].sum() / 2.7
    model = fit_problem(problem, 3, demandCol="demand", capacity=capacity, outlierCol="far")
    costs = problem.table.to_numpy() * customers[["weight"]].to_numpy()
    optimum = solve_exactly(costs, 3, customers["demand"], capacity)
    assert model.summary.trainingCost == pytest.approx(optimum)
    sites = model.transform(problem.rows)[:6]
    is_open = sites["id"].isin(model.medoidIds)
    assert sites["distance"].tolist() == np.where(is_open, 0, np.inf).tolist()
    assert sites["far"].tolist() == (~is_open).tolist()


def test_fit_with_candidates_and_fixed_ids_matches_brute_force():
    problem = make_problem(2, 20, 12)
    problem.rows["is_candidate"] = problem.rows.index.isin(range(4, 12))
    model = fit_problem(problem, 3, candidateCol="is_candidate", fixedIds=["town 0"])
    costs = compute_costs(problem)
    totals = [costs[:, [0, *pair]].min(axis=1).sum() for pair in combinations(range(4, 12), 2)]
    assert "town 0" in model.medoidIds
    assert model.summary.trainingCost == pytest.approx(min(totals))


@pytest.mark.parametrize("missing_fraction", [0, 0.7])
def test_fit_with_max_distance_serves_greatest_weight(missing_fraction):
    problem = make_problem(3, 25, 10, missing_fraction=missing_fraction)
    model = fit_problem(problem, 2, maxDistance=30, outlierCol="far")
    is_near = problem.table.to_numpy() <= 30
    weights = problem.rows["weight"]
    unserved = [weights @ ~is_near[:, pair].any(axis=1) for pair in combinations(range(10), 2)]
    scored = model.transform(problem.rows)
    assert model.summary.outlierWeight == pytest.approx(min(unserved))
    assert weights @ scored["far"] == pytest.approx(min(unserved))
    expected = np.nan_to_num(problem.look_up_distances(model, scored), nan=np.inf)
    assert scored["distance"].tolist() == expected.tolist()


def test_fit_with_euclidean_table_equals_ordinary_fit():
    points = load_four_groups()
    rows = pd.DataFrame({"id": range(len(points)), "x": points[:, 0], "y": points[:, 1]})
    params = {"k": 6, "idCol": "id", "featuresCols": ["x", "y"], "distanceMeasure": "euclidean"}
    expected = KMedoids(**params).fit(rows)
    model = KMedoids(**params, distanceTable=pd.DataFrame(cdist(points, points))).fit(rows)
    assert model.summary.trainingCost == pytest.approx(expected.summary.trainingCost)
    assert model.featureNames == ["x", "y"]
    assert get_centers(model).tolist() == points[model.medoidIds].tolist()


@pytest.mark.parametrize("params", [{}, {"method": "alternate"}, {"maxSize": 1100}])
def test_fit_with_partial_sample_is_near_brute_force(small_sample, params):
    problem = make_problem(4, 3000, 12, is_spatial=True)
    costs = compute_costs(problem)
    optimum = min(costs[:, sites].min(axis=1).sum() for sites in combinations(range(12), 3))
    model = fit_problem(problem, 3, **params)
    scored = model.transform(problem.rows)
    assert scored["distance"] @ scored["weight"] == pytest.approx(model.summary.trainingCost)
    assert optimum * (1 - 1e-9) <= model.summary.trainingCost < 1.05 * optimum
    assert max(model.summary.clusterSizes) <= params.get("maxSize", 3000)


@pytest.mark.parametrize("params", [{}, {"maxSize": 900}])
def test_fit_with_partial_sample_opens_the_only_site_of_rare_origins(small_sample, params):
    problem = make_problem(8, 3000, 12, is_spatial=True)
    for row, site in ((-1, 3), (-2, 7)):
        problem.table.iloc[row] = np.where(np.arange(12) == site, 5, np.nan)
    assert {"town 3", "town 7"} <= set(fit_problem(problem, 4, **params).medoidIds)


def test_fit_with_equal_features_or_zero_distances_keeps_rows_apart():
    table = pd.DataFrame([[5, 0, 9], [0, 5, 9], [9, 9, 0]], list("abc"), list("abc"))
    rows = TOWNS.assign(x=1.0, y=np.nan)
    model = create_estimator(table, 3, featuresCols=["x", "y"]).fit(rows)
    assert [model.medoidIds[label] for label in model.predict(TOWNS)] == ["b", "a", "c"]


def test_fit_with_any_layout_or_order_gives_same_model():
    problem = make_problem(5, 15, 6, missing_fraction=0.1)
    pairs = problem.to_pairs()
    layouts = [
        problem.table.iloc[::-1, ::-1],
        problem.table.reset_index(),
        pairs[["distance", "site", "origin"]].assign(note="by road"),
        pairs.set_axis(["from", "to", "minutes"], axis=1).sample(frac=1, random_state=0),
        pairs.set_index(["origin", "site"])["distance"],
        pairs.set_index(["site", "origin"])["distance"].rename("minutes"),
        pairs.set_axis(["From", "To", "minutes"], axis=1).iloc[:, ::-1],
        pairs.set_axis(["origin", "depot", "minutes"], axis=1).iloc[:, [1, 0, 2]],
        problem.table.rename_axis(index="origin", columns="site").T,
        pd.concat([pairs, pairs]).astype({"origin": "category", "distance": "Float64"}),
        pairs.astype(str),
        pa.Table.from_pandas(pairs),
        create_estimator(pairs).getDistanceTable(),
    ]
    expected = fit_problem(problem, 3).transform(problem.rows)
    for layout in layouts:
        model = fit_problem(Problem(problem.rows[::-1], layout), 3)
        pd.testing.assert_frame_equal(model.transform(problem.rows), expected)


@pytest.mark.parametrize("row_ids", [[1, 2, 3], [1.0, 2.0, 3.0], ["1", "2", "3"]])
def test_fit_with_integer_index_and_text_header_matches_ids_by_text(row_ids):
    table = pd.DataFrame(ONE_WAY.to_numpy(), [1, 2, 3], ["1", "2", "3"])
    model = create_estimator(table).fit(pd.DataFrame({"id": row_ids}))
    assert model.medoidIds == [row_ids[2]]
    assert model.clusterNames == {0: "3"}


def make_pairs(*rows):
    return pd.DataFrame(rows, columns=["origin", "site", "distance"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.eye(3), "must be a pandas, Arrow or polars table, not a numpy.ndarray"),
        (make_pairs(), "is empty"),
        (ONE_WAY.set_axis(list("aac")), "duplicate origin 'a'"),
        (ONE_WAY.set_axis(list("abb"), axis=1), "duplicate site 'b'"),
        (ONE_WAY.set_axis([1, "1", 2]), "duplicate origin '1'"),
        (ONE_WAY.replace(8, -8), "negative: -8 from 'c' to 'b'"),
        (ONE_WAY.astype(object).where(ONE_WAY != 8, "far"), "not a number"),
        (ONE_WAY > 1, "is of type bool"),
        (make_pairs(("a", "b", 1), ("a", "b", 2)), "conflicting distances from 'a' to 'b'"),
        (make_pairs(("a", None, 1)), "null site"),
        (make_pairs(("a", "b", 1)).iloc[:, :2], "no column of distances"),
        (make_pairs(("a", "b", 1)).iloc[:, :2].assign(km=1, minutes=2), "none is named 'distance'"),
        (pd.DataFrame(ONE_WAY.to_numpy(), columns=[1, 2, 3]), "row numbers as its index"),
        (pd.DataFrame([(0, 0, 0), (0, 1, 5), (1, 0, 4), (1, 1, 0)]), "row numbers as its index"),
        (make_pairs(*((index, index, 0) for index in range(3500))), "limit is 12,000,000"),
    ],
)
def test_constructor_with_invalid_table_raises(table, message):
    with pytest.raises(InputError, match=message):
        create_estimator(table)


@pytest.mark.parametrize(
    ("table", "rows", "params", "message"),
    [
        (ONE_WAY, {"id": list("abz")}, {}, "not an origin or a site.*for example z"),
        (ONE_WAY, {"id": ["a", "b", None]}, {}, "'id' is null"),
        (ONE_WAY, {"id": list("abbcc")}, {}, "duplicate id '[bc]'"),
        (ONE_WAY, {"id": [1, 2]}, {}, "of type int64, but the ids of distanceTable are text"),
        (ONE_WAY[["c"]], {"id": list("ab")}, {}, "No site of distanceTable, such as 'c'"),
        (ONE_WAY[["c"]], TOWNS, {"k": 2}, "only 1 distinct rows may be one"),
        (ONE_WAY[["c"]], TOWNS, {"fixedIds": ["a"]}, "fixedIds.*not sites.*'a'"),
        (ONE_WAY[["c"]], TOWNS.assign(c=True), {"candidateCol": "c"}, "2 rows that are not sites"),
        (ONE_WAY[["c"]].replace(2, np.nan), TOWNS, {}, "no distance to any site.*for example b"),
        (
            ONE_WAY.replace(2, np.nan),
            TOWNS.assign(c=[False, False, True]),
            {"candidateCol": "c"},
            "no distance to any candidate in distanceTable, such as 'b'",
        ),
        (ONE_WAY.rename(columns={"c": "c "}), TOWNS, {}, "for 'c ', but idCol 'id' has 'c'"),
        (ONE_WAY.rename(index={"a": "A"}), TOWNS, {}, "for 'A', but idCol 'id' has 'a'"),
        (
            pd.DataFrame(ONE_WAY.to_numpy(), [7, 110, 111], ["007", "110", "111"]),
            {"id": [7, 110, 111]},
            {},
            "for '007', but idCol 'id' has '7'",
        ),
        (ONE_WAY, TOWNS, {"idCol": None}, "idCol .* must be set"),
        (ONE_WAY, TOWNS, {"trim": 0.1}, "trim does not apply"),
        (ONE_WAY, TOWNS, {"featuresCol": "vector"}, "featuresCol does not apply"),
        (ONE_WAY, TOWNS.assign(x="text"), {"featuresCols": ["x"]}, "only draw the map"),
    ],
)
def test_fit_with_rows_that_do_not_suit_table_raises(table, rows, params, message):
    with pytest.raises(InputError, match=message):
        create_estimator(table).setParams(**params).fit(pd.DataFrame(rows))


def test_fit_with_unused_site_of_similar_id_logs_warning(caplog):
    table = ONE_WAY.rename(index={"b": "A"}, columns={"b": "A"})
    assert create_estimator(table).fit(TOWNS[::2]).medoidIds == ["c"]
    assert "1 sites of distanceTable, such as 'A'" in caplog.text


def test_fit_with_triangular_table_logs_warning(caplog):
    create_estimator(ONE_WAY).fit(TOWNS)
    assert "both directions" not in caplog.text
    create_estimator(ONE_WAY.where(ONE_WAY < 8)).fit(TOWNS)
    assert "both directions" in caplog.text


def test_fit_with_capacity_that_forces_missing_pair_raises():
    table = make_pairs(("a", "c", 1), ("b", "c", 1), ("c", "c", 0), ("d", "d", 0))
    with pytest.raises(InfeasibleError, match="no distance from 1 rows"):
        create_estimator(table, 2, maxSize=2).fit(pd.DataFrame({"id": list("abcd")}))


def test_transform_with_unknown_or_disconnected_origin_follows_handle_invalid():
    table = make_pairs(("a", "c", 1), ("b", "c", 2), ("new", "c", 3), ("island", "b", 1))
    model = create_estimator(table).fit(TOWNS)
    rows = pd.DataFrame({"id": ["new", "new", "island", "unknown"]})
    with pytest.raises(InputError, match=r"no distance to any medoid.*island"):
        model.transform(rows[:3])
    model.setHandleInvalid("keep")
    assert get_column(model.transform(rows), "distance") == [3, 3, None, None]
    assert model.predict(rows).tolist() == [0, 0, -1, -1]
    assert [model.predict({"id": row_id}) for row_id in rows["id"]] == [0, 0, None, None]


@pytest.mark.parametrize("params", [{}, {"capacity": 30, "demandCol": "demand"}])
def test_loaded_model_transforms_predicts_and_refits(tmp_path, params):
    problem = make_problem(6, 20, 8, missing_fraction=0.1)
    model = fit_problem(problem, 3, featuresCols=["x", "y"], **params)
    model.save(tmp_path / "model")
    expected = model.transform(problem.rows)
    for loaded in (sparkkm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(loaded.transform(problem.rows), expected)
        records = problem.rows.drop(columns=["x", "y"]).to_dict("records")
        assert loaded.predict(records).tolist() == expected["prediction"].tolist()
        assert get_centers(loaded).tolist() == get_centers(model).tolist()
        estimator = KMedoids(k=3, idCol="id", weightCol="weight", **params)
        refitted = estimator.refit(problem.rows, loaded)
        assert refitted.medoidIds == model.medoidIds
        assert [match.drift for match in refitted.alignment] == [0, 0, 0]


def test_loaded_estimator_has_table(tmp_path):
    create_estimator(ONE_WAY).save(tmp_path / "estimator")
    assert KMedoids.load(tmp_path / "estimator").fit(TOWNS).medoidIds == ["c"]


def test_load_with_table_of_another_save_raises(tmp_path):
    for name, table in (("first", ONE_WAY), ("second", ONE_WAY.T)):
        create_estimator(table).fit(TOWNS).save(tmp_path / name)
    shutil.copytree(tmp_path / "second/distances", tmp_path / "first/distances", dirs_exist_ok=True)
    with pytest.raises(InputError, match="is incomplete"):
        sparkkm.load(tmp_path / "first")


def test_refit_with_table_that_lacks_a_medoid_keeps_other_cluster_ids():
    problem = make_depot_problem(7)
    previous = fit_problem(problem, 5)
    closed, *kept = previous.medoidIds
    rows = problem.rows[problem.rows["id"] != closed]
    estimator = create_estimator(problem.table.drop(columns=closed), 5, weightCol="weight")
    model = estimator.refit(rows, previous)
    assert model.clusterIds == [1, 2, 3, 4, 5]
    assert [model.medoidIds[cluster_id] for cluster_id in range(1, 5)] == kept


def test_overwrite_deletes_tables_that_only_replaced_save_has(tmp_path):
    create_estimator(ONE_WAY).fit(TOWNS).save(tmp_path)
    estimator = KMedoids(k=1, featuresCols=["x"])
    estimator.fit(TOWNS.assign(x=1)).write().overwrite().save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "metadata"]
    estimator.write().overwrite().save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["metadata"]


def overwrite_after_failed_cleanup(path):
    """Overwrite `path` with an estimator twice. The first attempt cannot delete directories."""
    writer = KMedoids(k=1, featuresCols=["x"]).write().overwrite()
    failure = patch.object(ArrowStore, "clear_directory", side_effect=TimeoutError)
    with failure, pytest.raises(TimeoutError):
        writer.save(path)
    writer.save(path)


def test_overwrite_after_interrupted_one_deletes_old_tables(tmp_path):
    create_estimator(ONE_WAY).fit(TOWNS).save(tmp_path)
    overwrite_after_failed_cleanup(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["metadata"]


def test_overwrite_after_interrupted_one_keeps_files_of_user(tmp_path):
    KMedoids(k=2).save(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "distances").mkdir()
    TOWNS.to_csv(tmp_path / "data/towns.csv")
    TOWNS.to_parquet(tmp_path / "distances/towns.parquet")
    overwrite_after_failed_cleanup(tmp_path)
    assert len(list(tmp_path.glob("*/towns.*"))) == 2


def test_choose_k_without_table_uses_that_of_previous_model():
    previous = create_estimator(ONE_WAY).fit(TOWNS)
    choice = sparkkm.choose_k(KMedoids(idCol="id"), TOWNS, [2], by="cost", previous=previous)
    assert sorted(choice.model.medoidIds) == ["b", "c"]
    assert choice.model.summary.trainingCost == 1


def test_refit_of_model_without_table_raises():
    previous = KMedoids(k=1, featuresCols=["x"]).fit(TOWNS.assign(x=1))
    with pytest.raises(InputError, match=r"Only one .* has a distanceTable"):
        create_estimator(ONE_WAY).refit(TOWNS, previous)


def test_get_distance_measure_names_table(tmp_path):
    create_estimator(ONE_WAY).fit(TOWNS).write().overwrite().save(tmp_path)
    assert sparkkm.load(tmp_path).getDistanceMeasure() == "table"
    assert KMedoids().getDistanceMeasure() == "manhattan"
