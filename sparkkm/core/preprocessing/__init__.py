"""The feature pipeline, which turns input columns into the rows that are clustered.

A row passes through three representations:

- Original features: one feature for each number and one 0/1 indicator for each category, in the
  units and the column order of the input. Reported centers use this representation.
- Encoded features: the encoder's output. They equal the original features, unless the distance
  measure compares category codes, in which case each column is one feature.
- Transformed features: the encoded features after imputation, scaling, reordering and the measure's
  embedding (onto a sphere, for example). All distances are computed on these.
"""
