"""Creation and fitting of the feature pipeline: categories, scales and imputation values."""
