"""Conversion of the fitted k-means models of other libraries to sparkkm models."""
