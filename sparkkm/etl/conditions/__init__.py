"""The Spark SQL conditions of `--where` and `--candidates`, evaluated without Spark if possible.

`syntax` parses the supported subset, `coercion` applies Spark's implicit casts, and `compiler`
turns both into the `expressions` that tasks evaluate on Arrow batches. `evaluation` applies a
condition to `Rows`, and leaves to Spark any whose result is in doubt.
"""
