"""Regression on the dummies of the absorbed fixed effects, without building the dummies.

- `solver` is the entry point, and `layout` maps rows to entries of an effect table.
- `schur_complement` eliminates the main effect, which is the one with the most groups. It defines
  the notation. `assembly` builds the remaining system explicitly.
- `schur_solver` selects the method for that system: `conjugate_gradients`, optionally with
  `preconditioner` and `multigrid`, or `frontal_cholesky`.
- `graph` and `rank_probing` determine the rank, and `leverage` the diagonal of the hat matrix.
- `sparse` has the sparse matrix operations, and `sorting` the sorts by key and by group.
"""
