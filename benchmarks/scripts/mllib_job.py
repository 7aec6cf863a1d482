"""spark-submit mllib_job.py INPUT OUTPUT K FEATURES: a plain MLlib clustering job."""

import sys

from pyspark.ml import Pipeline
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.sql import SparkSession

input_path, output_path, k, features = sys.argv[1:]
spark = SparkSession.builder.getOrCreate()
rows = spark.read.parquet(input_path)
stages = [
    VectorAssembler(inputCols=features.split(","), outputCol="assembled"),
    StandardScaler(inputCol="assembled", outputCol="features", withMean=True),
    KMeans(k=int(k), seed=2027),
]
model = Pipeline(stages=stages).fit(rows)
model.transform(rows).drop("assembled", "features").write.parquet(f"{output_path}/assignments")
model.save(f"{output_path}/model")
spark.stop()
