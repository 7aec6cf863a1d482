"""Tables as validated blocks of transformed rows: reading, sampling and prediction."""
