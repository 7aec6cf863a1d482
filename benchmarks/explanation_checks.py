"""Checks of names and rules that read only their text and the rows. The tests use them too."""

import re

import numpy as np
import pandas as pd

_COMPARISON = re.compile(r"(low|high|early|late|lowest|highest|earliest|latest) (.+)")


def match_phrase(phrase: str, rows: pd.DataFrame, labels: pd.Series, cluster: int):
    """Return where a reader would find `phrase`, from the name of `cluster`, to be true.

    The result is a boolean for each row, and one for each cluster by id.
    """
    if "=" in phrase:
        name, _, category = phrase.removeprefix("not ").partition("=")
        has_category = rows[name].astype(str).str.strip().str.lower() == category.lower()
        frequencies = has_category[rows[name].notna()].groupby(labels).mean()
        if phrase.startswith("not "):
            return ~has_category, frequencies < 0.25
        return has_category, frequencies > 0.5
    if phrase.startswith("no "):
        phrase = f"{phrase[3:]} around 0"
    name, is_value, text = phrase.partition(" around ")
    word, name = ("around", name) if is_value else _COMPARISON.fullmatch(phrase).groups()
    values = rows[name]
    if values.dtype.kind == "M":
        values = (values.dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds()
        text = is_value and pd.Timestamp(text).timestamp()
    values = values.astype(float) * (-1 if word.startswith(("low", "earl")) else 1)
    groups = values.groupby(labels)
    if is_value:
        errors = (values - float(text)).abs()
        radius = errors[labels == cluster].quantile(0.75)
        return errors <= radius, errors.groupby(labels).median() <= radius
    if word.endswith("est"):
        is_extreme = groups.mean() == groups.mean().max()
        return values >= groups.quantile(0.25)[cluster], is_extreme
    return values > values.mean(), groups.mean() > values.mean()


def score_name(name: str, rows: pd.DataFrame, labels: pd.Series, cluster: int):
    """Return the clusters of which `name` is true, and the fraction of each one's rows it fits."""
    matches = [match_phrase(phrase, rows, labels, cluster) for phrase in name.split(", ")]
    row_matches, cluster_matches = (
        pd.concat(masks, axis=1) for masks in zip(*matches, strict=True)
    )
    is_true = cluster_matches.eq(True).all(axis=1)
    return is_true.index[is_true].tolist(), row_matches.all(axis=1).groupby(labels).mean()


def build_score_query(rules: pd.DataFrame) -> str:
    """Return a query for the precision and recall of each of `rules`, on the table `scored`."""
    terms = []
    for cluster, rule in rules["rule"].items():
        members = f"CAST(COUNT(CASE WHEN ({rule}) AND prediction = {cluster} THEN 1 END) AS DOUBLE)"
        terms.append(f"{members} / NULLIF(COUNT(CASE WHEN {rule} THEN 1 END), 0)")
        terms.append(f"{members} / NULLIF(COUNT(CASE WHEN prediction = {cluster} THEN 1 END), 0)")
    return f"SELECT {', '.join(terms)} FROM scored"


def measure_rule_errors(rules: pd.DataFrame, run_query) -> np.ndarray:
    """Return by how much each rule's precision or recall differs from the count of `run_query`."""
    counted = np.array(run_query(build_score_query(rules)), float).reshape(-1, 2)
    stated = rules[["precision", "recall"]].to_numpy()
    return np.abs(np.nan_to_num(counted, nan=-1) - np.nan_to_num(stated, nan=-1)).max(axis=1)
