"""`residualize`, for frames, files and matrices."""

from collections.abc import Hashable
from typing import Any

from partialout.estimation.residualization import (
    build_control_basis,
    residualize_matrix,
    residualize_source,
)
from partialout.exceptions import PartialOutError
from partialout.execution.threads import enter_job
from partialout.formula.arguments import parse_column_names
from partialout.formula.column_selection import ColumnSelection
from partialout.io.file_options import NAArgument
from partialout.sample.column_matrix import is_matrix, open_array_source, validate_matrix
from partialout.sample.data_input import resolve_file_options
from partialout.sample.wide_input import open_wide_source
from partialout.text_formatting import format_list


def residualize(
    data: Any,
    columns: ColumnSelection = None,
    *,
    controls: Any = None,
    absorb: Any = None,
    weights: Hashable | Any = None,
    preserve: Any = None,
    add_mean: bool = False,
    missing: str | None = None,
    suffix: str = "",
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
) -> Any:
    """Return the residuals of any number of columns on the same controls, aligned with `data`.

    A frame or file gives a frame of `columns`. A numpy or scipy.sparse matrix gives an array of its
    own shape, and `controls`, `absorb`, `weights` and `preserve` are then arrays or frames with the
    same rows. A dropped row is null or NaN.

    Args:
        data: The input, in any form that `fit` accepts, or a matrix of shape (rows, columns).
        columns: The columns to residualize: names, or patterns such as `re.compile("^gene")`.
        controls: The columns to control for. Text and categorical columns are dummy-coded.
        absorb: The columns whose groups each get an intercept (fixed effects).
        weights: The column of analytic weights.
        preserve: The columns that are fitted along with the controls, but whose part is kept.
        add_mean: Whether to add each column's weighted mean to its residuals.
        missing: `"listwise"` drops a row that is missing in one column from all, and is the default
            for frames and files. `"columnwise"` fits each column on its own complete rows, and is
            the default for matrices.
        suffix: The text appended to each column name, so that the result can be joined to `data`.
        na: The strings that denote a missing value in a file. A list replaces the default list,
            and `{"salary": ["pending"]}` adds to it for one column.
        sheet: The workbook sheet to read.
        encoding: The text encoding of a file, such as `"cp1250"`. By default it is detected.
        decimal: A file's decimal mark, `"."` or `","`, for cells such as `1,129` that fit both.
        summary_rows: `"auto"` leaves out a file's totals and other summary rows; `"keep"` does not.
    """
    options = resolve_file_options(data, locals())
    with enter_job():
        if not is_matrix(data):
            preserved_names = parse_column_names(preserve, "preserve")
            source, spec = open_wide_source(
                data, columns, options,
                controls=controls, absorb=absorb, weights=weights, preserve=preserved_names,
            )  # fmt: skip
            names = [f"{outcome.label}{suffix or ''}" for outcome in spec.outcomes]
            return residualize_source(source, spec, names, preserved_names, add_mean, missing)[0]
        keywords = {"columns": columns, "suffix": suffix or None, **options.to_keywords()}
        if conflicts := [name for name, value in keywords.items() if value is not None]:
            raise PartialOutError(
                f"The data is a matrix, so omit {format_list(conflicts)}: every column is "
                "residualized. Pass the controls as controls=.",
                code="conflicting_parameters",
            )
        matrix = validate_matrix("data", data)
        basis = build_control_basis(
            *open_array_source(matrix.shape[0], controls, absorb, weights, preserve)
        )
        return residualize_matrix(basis, matrix, add_mean, missing).reshape(data.shape)
