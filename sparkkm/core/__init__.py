"""The clustering algorithms and the fitted model, independent of Spark.

Nothing here imports pyspark, so the same code runs on a driver, in a task and without a cluster.
The entry points are `training.train_model` and `model.FittedModel`.
"""
