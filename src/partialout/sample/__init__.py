"""Construction of the estimation sample from a model specification and a data source.

`data_input` opens the source. `preparation` runs the stages: `variables`, `fitted_transforms` (with
`periods` and `row_filter`), `counting` (with `cells`), `label_validation` and `encoding` (with
`design_matrix`). The result is an `estimation_sample.Sample`, whose `block_builder` converts chunks
to blocks. `subsets` derives other samples, `row_labels` names rows, and `messages` formats notes
and errors about dropped rows.

`computed_columns` adds groupings such as `cut()`, `survey_design` counts sampling units, and
`sparse_design` stores large categories as codes. `slope_gradient` and `column_overrides` serve
`at`. `wide_input`, `pair_input` and `column_matrix` read many columns at once.
"""

from partialout.sample.block_builder import AbsorbedEffect
from partialout.sample.design_matrix import DesignTerm, TermRoles
from partialout.sample.estimation_sample import Sample
from partialout.sample.preparation import prepare_sample

__all__ = ["AbsorbedEffect", "DesignTerm", "Sample", "TermRoles", "prepare_sample"]
