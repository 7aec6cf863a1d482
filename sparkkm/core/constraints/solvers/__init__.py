"""Solvers for three optimization problems on plain arrays. They know nothing about features.

| Problem                | Entry point                                            |
|------------------------|--------------------------------------------------------|
| transportation         | `transportation.solve_transportation`                  |
| generalized assignment | `generalized_assignment.solve_generalized_assignment`  |
| set partitioning       | `set_partitioning.solve_set_partitioning`              |

`problem` has the types that the first two share. The other modules are their subroutines.
"""
