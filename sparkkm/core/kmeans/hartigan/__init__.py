"""The k-means search for centers that are means, built on Hartigan's method.

That method moves a single row whenever it lowers the cost (Hartigan and Wong, 1979). Unlike Lloyd's
algorithm it accounts for the shift of both means. That matters most for small clusters in many
dimensions, where each row pulls its own mean so close that Lloyd's algorithm never reassigns it.

`search` splits and merges clusters by `relocation`, and then calls a `descent`. The descents differ
in how they find the clusters that a row might join: `tiles` for few features, `shortlists` for
many, and `sparse` for sparse rows. `moves` has the arithmetic that they share, and `shortlisting`
the matrix products of `shortlists`.
"""
