"""Clustering under constraints on each cluster's size or total demand. Import only `api`.

The *load* of a cluster is the total demand of its rows; under size constraints each row has a
demand of 1. Each cluster has a *price*, the dual variable of its load bounds, and a row goes to the
cluster that minimizes its cost plus that price (`assigner`).

`fit` runs these steps:

1. `bounds` converts the Params to load bounds, and rejects infeasible ones.
2. `search_run` optimizes centers and prices on a `demand_sample`, often from a `bisection`. It
   alternates a center update with a transportation problem (`search`, `column_generation`,
   `solvers`). If the sample holds all rows, it also assigns the split rows whole, and may improve
   medoids by `neighborhood_search`.
3. `price_correction` adjusts the prices in passes over all rows (`load_aggregator`) until the
   bounds hold exactly. The few rows that prices cannot assign get an override (`state`).
"""
