"""The values that `partialout.fit` accepts for a parameter, for help texts and menus.

Importing this module loads neither numpy nor polars.
"""

from partialout.covariance.registry import list_vcov_choices

__all__ = ["list_vcov_choices"]
