"""Distance measures, each composed of independent parts.

- `metrics`: the reduced distance between two points, and the search for the nearest points.
- `scales`: the conversion of a reduced distance to the distance that users see.
- `input_specs`: the input that a measure accepts, and its embedding for the metric.
- `center_statistics`: the best center of a cluster, and its distributed update.

`measures` combines the parts, and `registry` finds a measure by its `distanceMeasure` name.
"""
