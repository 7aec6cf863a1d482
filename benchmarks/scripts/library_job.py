"""spark-submit library_job.py INPUT OUTPUT K FEATURES: mllib_job.py with sparkkm's KMeans."""

import sys

from pyspark.sql import SparkSession

from sparkkm import KMeans

input_path, output_path, k, features = sys.argv[1:]
spark = SparkSession.builder.getOrCreate()
rows = spark.read.parquet(input_path)
estimator = KMeans(k=int(k), seed=2027, featuresCols=features.split(","), scaling="standard")
model = estimator.fit(rows)
model.transform(rows).write.parquet(f"{output_path}/assignments")
model.save(f"{output_path}/model")
spark.stop()
