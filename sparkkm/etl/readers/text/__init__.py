"""Type inference and parsing for columns that arrive as text, from delimited files or from JSON.

Tasks count the value patterns of every column (`profiles`). From those the driver decides how
each column is parsed (`inference`, `planning`), and tasks then convert it (`conversion`).
`parsing` runs these steps.
"""
