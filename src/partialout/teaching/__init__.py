"""Teaching material that shows what controlling for a variable does to a slope.

`simulation` and `scenarios` generate data with known effects; the scenarios' equations are in
`causal_models`. `explorer` builds an interactive HTML page, and `worked_example` explains the
calculation of a fit's slope step by step.
"""
