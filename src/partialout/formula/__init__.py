"""Parsing and evaluation of model formulas. No formula text is ever executed as Python.

- `parser`: formula text to a syntax tree.
- `terms`, `formula_parts`: the tree to terms, fixed effects and instruments.
- `expressions`, `basis_functions`: evaluation of arithmetic, polynomials and splines.
- `arguments`, `model_spec`: the keyword arguments of a call, and the resulting `ModelSpec`.
"""
