"""The core's `TableAdapter`, `BatchSource` and `ModelStore`, implemented on Spark."""
