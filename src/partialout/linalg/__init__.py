"""Numerical linear algebra on blocks of rows.

- `projection` reduces the rows to an R factor, with the fixed effects removed.
- `least_squares` and `two_stage_least_squares` solve regressions in that factor.
- `iterative_refinement` corrects ill-conditioned solutions in extended precision.
- `fixed_effects` solves for the absorbed effects, and computes their rank and leverages.
"""
