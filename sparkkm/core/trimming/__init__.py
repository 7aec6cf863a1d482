"""Trimmed k-means and k-medoids (Cuesta-Albertos, Gordaliza and Matrán, 1997).

The fraction `trim` of the weight that is farthest from its centers is excluded from the cost.
`fit` runs `initialization` and `relocation` on the sample, and `iteration` on all rows.
"""
