"""`residualize_file`, which writes a copy of a data file with residualized columns."""

import os
from collections.abc import Hashable
from pathlib import Path

import polars as pl

from partialout.column_names import find_column_index
from partialout.estimation.residualization import residualize_source
from partialout.exceptions import PartialOutError
from partialout.execution.threads import enter_job
from partialout.formula.arguments import parse_column_names
from partialout.formula.column_selection import ColumnSelection
from partialout.formula.model_spec import ColumnNames
from partialout.interpretation.notes import format_notes
from partialout.io.atomic_write import write_atomically
from partialout.io.file_options import NAArgument
from partialout.io.table import deduplicate_names
from partialout.io.writers import validate_output_path, write_table
from partialout.sample.data_input import resolve_file_options
from partialout.sample.wide_input import open_wide_source
from partialout.sources.file import FileSource
from partialout.sources.local_streams import TextFileSource
from partialout.sources.parquet import ParquetSource


def residualize_file(
    data: str | os.PathLike[str],
    columns: ColumnSelection,
    output: str | os.PathLike[str],
    *,
    controls: ColumnNames = None,
    absorb: ColumnNames = None,
    weights: Hashable | None = None,
    preserve: ColumnNames = None,
    add_mean: bool = False,
    missing: str | None = None,
    suffix: str = "",
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
) -> list[str]:
    """Copy a file with some columns replaced by their residuals, and return the notes.

    These keywords are those of `residualize`: `controls`, `absorb`, `weights`, `preserve`,
    `add_mean`, `missing`, `na`, `sheet`, `encoding`, `decimal` and `summary_rows`.

    Args:
        data: The path of the file to read.
        columns: The columns to residualize: names, or patterns such as `re.compile("^gene")`.
        output: The file to write. Its extension selects the format, which must be Parquet if the
            input is streamed.
        suffix: If it is not empty, `columns` are kept, and each residual is added as a column named
            `name + suffix`.

    Returns:
        The notes from reading and residualizing the data.
    """
    data, output = os.fspath(data), os.fspath(output)
    validate_output_path(output, data)
    preserved_names = parse_column_names(preserve, "preserve")
    source, spec = open_wide_source(
        data, columns, resolve_file_options(data, locals()),
        controls=controls, absorb=absorb, weights=weights, preserve=preserved_names,
    )  # fmt: skip
    if isinstance(source, FileSource):
        header_names, file = source.file.column_names, source.file
    else:
        assert isinstance(source, ParquetSource | TextFileSource)
        if Path(output).suffix.lower() != ".parquet":
            raise PartialOutError(
                f"{data} is streamed, so output must be a Parquet file; got {output}. "
                "Use the extension .parquet.",
                code="wrong_output_extension",
            )
        lazy_frame, file = source.scan_all_columns(), None
        header_names = lazy_frame.collect_schema().names()
    existing_names = deduplicate_names(header_names)
    residual_names = [
        existing_names[find_column_index(outcome.value, header_names)] + suffix
        for outcome in spec.outcomes
    ]
    if len(set(residual_names)) < len(residual_names):
        raise PartialOutError(
            "columns lists the same column twice. List each only once.", code="duplicate_column"
        )
    if suffix and (conflicting_names := set(residual_names) & set(existing_names)):
        raise PartialOutError(
            f"The data already has a column {min(conflicting_names)!r}. Choose another suffix.",
            code="duplicate_column",
        )
    with enter_job():
        residuals, notes = residualize_source(
            source, spec, residual_names, preserved_names, add_mean, missing
        )
        if file is not None:
            write_table(
                file.read_original_frame().with_columns(*residuals),
                output,
                source=file,
                new_columns=residual_names,
            )
        else:
            output_frame = pl.concat(
                [lazy_frame.drop(set(residual_names) & set(existing_names)), residuals],
                how="horizontal",
            )
            output_names = list(dict.fromkeys([*existing_names, *residual_names]))
            with write_atomically(output) as temporary_path:
                output_frame.select(output_names).sink_parquet(temporary_path)
                source.validate_unchanged()
    return format_notes(notes)
