"""`from_model`, which converts a fitted statsmodels or pyfixest model to a `Fit`.

`statsmodels_reader` and `pyfixest_reader` describe the model as an `external_model`, `regressors`
selects x, `conversion` refits the model, and `comparison` checks the refit against it.
"""

from partialout.interop.conversion import from_model

__all__ = ["from_model"]
