"""The reader for delimited text, which infers each requested column's type from the whole file.

The first rows give a tentative format for each column. One pass parses the file in those formats
and collects type evidence. The file is read again only if the evidence contradicts them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from partialout.column_names import ColumnUse, find_column_index, has_column
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.io.column_formats import (
    MAX_HINT_COLUMNS,
    ColumnFormat,
    FormatHints,
    convert_if_lossless,
    convert_text_column,
    find_unambiguous_format,
    infer_column_format,
    replace_nan_with_null,
)
from partialout.io.file_content import FileContent
from partialout.io.file_options import FileOptions
from partialout.io.table import (
    SequentialFile,
    TextDialect,
    TypedColumns,
    deduplicate_names,
)
from partialout.io.text_blocks import NumericColumns, TextBlock
from partialout.io.text_column import UNAMBIGUOUS_DECIMAL_PATTERN, Cell, RowNumberLookup, TextColumn
from partialout.io.text_table import TextTable
from partialout.io.type_inference import TypeEvidence, collect_type_evidence, make_decimal_evidence
from partialout.io.value_parsers import ValueFormat
from partialout.notes import Note


@dataclass(frozen=True)
class _ParsePlan:
    """The settings for parsing each block: the format of each requested column, by name.

    If `column_formats` is empty, the columns are left as unparsed text.
    """

    column_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    float_null_markers: Mapping[int, str] = field(default_factory=dict)
    """The missing-value marker, by index, of each decimal column that polars parses directly."""


type _ParsedBlock = tuple[pl.DataFrame, dict[str, TypeEvidence]]
"""The parsed values of one block, and the type evidence by column name."""


class DelimitedFile(SequentialFile):
    """A reader of a delimited text file, such as CSV, that infers column types from the cells.

    `requested_names` help to locate the header row.
    """

    def __init__(
        self, content: FileContent, requested_names: Collection[str], options: FileOptions
    ) -> None:
        self.content = content
        self._parse_plans: dict[tuple[tuple[str, ColumnUse], ...], _ParsePlan] = {}
        with self.content.translate_read_errors():
            self._table = TextTable(content, requested_names, options)
        with content.suggest_encoding():
            super().__init__(content, self._table.column_names, options)
        encoding = content.encoding or "utf-8"
        for name in () if encoding.startswith("utf") else requested_names:
            round_tripped_name = name.encode(encoding, "replace").decode(encoding)
            if round_tripped_name != name and not has_column(name, self.column_names):
                raise PartialOutError(
                    f"{content.name} is not in UTF-8, and was read as "
                    f"{encoding}, which cannot encode {name!r}. Give its encoding with "
                    "encoding= (--encoding), or save it as UTF-8 (in Excel, as CSV UTF-8).",
                    code="invalid_encoding",
                )
        self.separator = self._table.header.separator

    @property
    def format_hints(self) -> FormatHints:
        """The file-level hints that resolve an ambiguous decimal mark or date order."""
        return FormatHints(lambda: self._unambiguous_formats, self.options, self.separator)

    def read_columns(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        """Read the columns in `column_uses`, each typed from the evidence of the whole file."""
        with self.content.translate_read_errors():
            if self._table.is_short:
                return self._read_short_table(column_uses)
            plan, frames = self._infer_parse_plan(column_uses, keep_frames=True)
            frames = frames or [frame for frame, _ in self._iter_parsed_blocks(column_uses, plan)]
            frame = pl.concat(frames, rechunk=False)
            return TypedColumns(frame, self._collect_notes(plan.column_formats))

    def iter_batches(self, column_uses: Mapping[str, ColumnUse]) -> Iterator[pl.DataFrame]:
        with self.content.translate_read_errors():
            plan, _ = self._infer_parse_plan(column_uses, keep_frames=False)
            yield from self._iter_verified_frames(
                frame for frame, _ in self._iter_parsed_blocks(column_uses, plan)
            )

    def collect_notes(self, column_uses: Mapping[str, ColumnUse]) -> tuple[Note, ...]:
        with self.content.translate_read_errors():
            return self._collect_notes(
                self._infer_parse_plan(column_uses, keep_frames=False)[0].column_formats
            )

    def iter_original_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the data rows block by block, with every column as unparsed text."""
        unique_names = deduplicate_names(self.column_names)

        def read_text_frame(block: TextBlock) -> pl.DataFrame:
            return pl.DataFrame(
                {
                    unique_names[i]: cells
                    for i, cells in block.read_cells(range(block.column_count)).items()
                }
            )

        with self.content.translate_read_errors():
            self._table.resolve_excluded_rows()
            yield from self._iter_verified_frames(self._table.map_blocks(read_text_frame))

    def get_row_numbers(self, row_indices: IntArray) -> IntArray:
        with self.content.translate_read_errors():
            return self._table.get_row_numbers(row_indices)

    def detect_text_dialect(self) -> TextDialect:
        """Return the file's separator and whether it uses a decimal comma.

        A decimal comma is assumed if no sampled column requires a decimal point, and either a
        column requires a decimal comma or the separator is a semicolon.
        """
        value_formats = self._unambiguous_formats
        if self.options.decimal:
            return TextDialect(self.separator, self.options.decimal == ",")
        has_decimal_comma = "point" not in value_formats and (
            "comma" in value_formats or self.separator == ";"
        )
        return TextDialect(self.separator, has_decimal_comma)

    def infer_column_types(self, frame: pl.DataFrame) -> pl.DataFrame:
        index_by_name = {name: i for i, name in enumerate(deduplicate_names(self.column_names))}

        def convert_column(column: pl.Series) -> pl.Series:
            na = self.get_na_markers(index_by_name.get(column.name, -1))
            return convert_if_lossless(column.alias(""), na, self.format_hints)

        return pl.DataFrame({column.name: convert_column(column) for column in frame})

    def _iter_verified_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield the non-empty `frames`. Raise if the file has no data rows or changes meanwhile."""
        self._table.sample  # noqa: B018 (raises if the file has no data rows)
        for frame in filter(len, frames):
            self.content.validate_unchanged()
            yield frame

    def _read_short_table(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        """Read a table that fits in the sample, so that no tentative parse plan is needed."""
        self._table.resolve_excluded_rows()
        text_columns = self._read_sample_columns(column_uses)
        column_formats = self._infer_formats(
            column_uses,
            {
                name: collect_type_evidence(text_columns[name], column_uses[name])
                for name in column_uses
            },
        )
        frame = pl.DataFrame(
            {
                name: convert_text_column(text_columns[name], column_formats[name])
                for name in column_uses
            }
        )
        return TypedColumns(frame, self._collect_notes(column_formats))

    def _infer_parse_plan(
        self, column_uses: Mapping[str, ColumnUse], keep_frames: bool
    ) -> tuple[_ParsePlan, list[pl.DataFrame]]:
        """Return the cached or newly inferred parse plan for `column_uses`, and a list of frames.

        The list has the parsed blocks if `keep_frames` is true and this call confirmed the formats
        inferred from the sample. Otherwise it is empty.
        """
        cache_key = tuple(column_uses.items())
        if cache_key in self._parse_plans:
            return self._parse_plans[cache_key], []

        def try_sample_formats() -> tuple[_ParsePlan, dict[str, TypeEvidence], list[pl.DataFrame]]:
            """Infer tentative formats from the sample, and check them against the whole file.

            Return the tentative plan, the whole file's type evidence by column name, and the parsed
            frames if `keep_frames` is true. If the sample yields no formats or the file contradicts
            them, the plan and the list of frames are empty.
            """
            decimal_cells = self._find_decimal_cells(column_uses)
            text_columns = self._read_sample_columns(
                {name: use for name, use in column_uses.items() if name not in decimal_cells}
            )
            sample_evidence = {
                name: make_decimal_evidence(decimal_cells[name])
                if name in decimal_cells
                else collect_type_evidence(text_columns[name], use)
                for name, use in column_uses.items()
            }
            if column_formats := self._try_infer_formats(column_uses, sample_evidence):
                tentative_plan = _ParsePlan(
                    column_formats,
                    {find_column_index(name, self.column_names): "NA" for name in decimal_cells}
                    | self._select_float_columns(text_columns, sample_evidence, column_formats),
                )
                evidence, frames = self._collect_file_evidence(
                    column_uses, tentative_plan, keep_frames, sample_evidence
                )
                if self._try_infer_formats(column_uses, evidence) == column_formats:
                    return tentative_plan, evidence, frames
            return _ParsePlan(), *self._collect_file_evidence(
                column_uses, _ParsePlan(), False, dict.fromkeys(column_uses, TypeEvidence())
            )

        tentative_plan, evidence, frames = self._table.run_without_summary_rows(try_sample_formats)
        self._parse_plans[cache_key] = _ParsePlan(
            self._infer_formats(column_uses, evidence), tentative_plan.float_null_markers
        )
        return self._parse_plans[cache_key], frames

    def _collect_notes(self, column_formats: Mapping[str, ColumnFormat]) -> tuple[Note, ...]:
        """Return the notes on an unusual encoding, on excluded rows and of `column_formats`."""
        encoding = self.content.detected_encoding
        is_expected = encoding in (None, "cp1252")
        return (
            *([] if is_expected else [Note("encoding_detected", encoding=encoding)]),
            *self._table.notes,
            *(
                column_format.note
                for column_format in column_formats.values()
                if column_format.note
            ),
        )

    def _find_decimal_cells(self, column_uses: Mapping[str, ColumnUse]) -> dict[str, Cell]:
        """Return, by name, a cell that shows a numeric column of a wide model to have decimals.

        Such a column is parsed as Float64 without a sample, whose cost for each column would exceed
        that of reading it. The file's pass still checks every cell.
        """
        if len(column_uses) <= MAX_HINT_COLUMNS:
            return {}
        rows, cells = self._table.sample.split_first_rows(5), {}
        label_indices = {
            find_column_index(name, self.column_names)
            for name, use in column_uses.items()
            if use == "label"
        }
        for name, index in self._find_column_indices(column_uses).items():
            if index not in label_indices and self.get_na_markers(index) is None:
                for row_number, row in rows.items():
                    text = row[index] if index < len(row) else ""
                    if UNAMBIGUOUS_DECIMAL_PATTERN.fullmatch(text) and float(text):
                        cells[name] = Cell(row_number, text)
                        break
        return cells

    def _read_sample_columns(self, column_uses: Mapping[str, ColumnUse]) -> dict[str, TextColumn]:
        """Return the requested columns of the first rows as text, by name."""
        column_indices, sample = self._find_column_indices(column_uses), self._table.sample
        raw_columns = sample.read_cells(sorted(set(column_indices.values())))
        return {
            name: self._make_text_column(name, i, raw_columns[i], sample.row_numbers.item)
            for name, i in column_indices.items()
        }

    def _make_text_column(
        self, name: str, index: int, raw_text: pl.Series, get_row_number: RowNumberLookup
    ) -> TextColumn:
        """Wrap `raw_text` in a `TextColumn`. Raise if one of its cells has undecodable bytes."""
        cells = TextColumn(raw_text, self.get_na_markers(index), get_row_number)
        if self.content.has_undecodable_bytes and (
            cell := cells.find_first_cell(cells.raw_text.str.contains("\ufffd"))
        ):
            raise PartialOutError(
                f"Column {name!r} has {cell}, which is not in the encoding that the file was read "
                f"in ({self.content.encoding}). Check the cell, and give encoding= "
                "(--encoding) or save the file as UTF-8.",
                column=name,
                code="invalid_encoding",
            )
        return cells

    def _select_float_columns(
        self,
        text_columns: Mapping[str, TextColumn],
        evidence: Mapping[str, TypeEvidence],
        column_formats: Mapping[str, ColumnFormat],
    ) -> dict[int, str]:
        """Select the columns that polars can parse directly as Float64, without a text stage.

        Return a map from each such column's index to the first missing-value marker in its sample,
        or to "" if it has none. A column qualifies if its sampled cells in `text_columns` are plain
        numbers in the decimal-point format, and not all integers. A column does not qualify if
        one of its markers in `na` is a number, because that marker must be matched as text.
        """
        null_markers, text_indices = {}, set()
        for name, column in text_columns.items():
            index, text = find_column_index(name, self.column_names), column.text
            has_markers = text.null_count() > column.raw_text.null_count()
            null_markers[index] = (
                column.raw_text.filter(text.is_null()).drop_nulls()[0] if has_markers else ""
            )
            is_decimal = (
                column_formats[name].value_format == "point"
                and "fraction" in evidence[name].first_cells
            )
            has_numeric_marker = (
                column.na
                and pl.Series(list(column.na)).str.strip_chars().cast(float, strict=False).count()
            )
            if (
                not is_decimal
                or has_numeric_marker
                or (
                    column.plain_numbers is None
                    and text.cast(pl.Float64, strict=False).count() < text.count()
                )
            ):
                text_indices.add(index)
        return {
            index: marker for index, marker in null_markers.items() if index not in text_indices
        }

    def _collect_file_evidence(
        self,
        column_uses: Mapping[str, ColumnUse],
        plan: _ParsePlan,
        keep_frames: bool,
        evidence: dict[str, TypeEvidence],
    ) -> tuple[dict[str, TypeEvidence], list[pl.DataFrame]]:
        """Parse the whole file with `plan`, and merge each block's type evidence into `evidence`.

        Return the merged evidence by column name and a list of the parsed frames. The list is empty
        unless `keep_frames` is true.
        """
        frames = []
        for frame, block_evidence in self._iter_parsed_blocks(
            column_uses, plan, with_evidence=True
        ):
            evidence = {name: evidence[name] + block_evidence[name] for name in column_uses}
            frames += [frame] if keep_frames else []
        return evidence, frames

    def _iter_parsed_blocks(
        self, column_uses: Mapping[str, ColumnUse], plan: _ParsePlan, with_evidence: bool = False
    ) -> Iterable[_ParsedBlock]:
        """Yield each block's frame, parsed with `plan`, and its type evidence by column name.

        Each column's evidence is empty if `with_evidence` is false, or if polars parsed the column
        directly as Float64.
        """
        column_indices = self._find_column_indices(column_uses)

        def read_column(
            name: str, raw_text: pl.Series, get_row_number: RowNumberLookup
        ) -> tuple[pl.Series, TypeEvidence]:
            if raw_text.dtype == pl.Float64:
                return replace_nan_with_null(raw_text), TypeEvidence()
            cells = self._make_text_column(name, column_indices[name], raw_text, get_row_number)
            typed_values = (
                convert_text_column(cells, plan.column_formats[name])
                if plan.column_formats
                else raw_text
            )
            if not with_evidence:
                return typed_values, TypeEvidence()
            return typed_values, collect_type_evidence(cells, column_uses[name])

        screen = self._table.screen
        key_indices = screen.key_indices if screen else ()
        # A marker slows polars by half, so keys have one only if it is likely to occur.
        key_marker = "NA" if screen and self._table.sample.has_text(b"NA") else ""
        numeric_columns: NumericColumns = {
            index: (pl.Int64, key_marker)
            for index in (screen.integer_key_indices if screen else ())
            if index not in column_indices.values()
        } | {index: (pl.Float64, marker) for index, marker in plan.float_null_markers.items()}

        def read_block(block: TextBlock) -> _ParsedBlock:
            cells = block.read_cells(
                sorted({*column_indices.values(), *key_indices}), numeric_columns
            )
            parsed_columns = {
                name: read_column(name, cells[i], block.row_numbers.item)
                for name, i in column_indices.items()
            }
            frame = pl.DataFrame(
                {name: typed_values for name, (typed_values, _) in parsed_columns.items()}
            )
            if screen and len(frame):
                # A key that is fully parsed has no label, and is compared faster as numbers.
                for column, index in zip(frame, column_indices.values(), strict=True):
                    if column.dtype.is_numeric() and column.count() == cells[index].count():
                        cells[index] = column
                screen.add_block(
                    int(block.row_numbers[0]),
                    frame if plan.column_formats else (c.cast(float, strict=False) for c in frame),
                    [cells[index] for index in key_indices],
                    block.is_last,
                )
            return frame, {name: evidence for name, (_, evidence) in parsed_columns.items()}

        return self._table.map_blocks(read_block)

    def _infer_formats(
        self, column_uses: Mapping[str, ColumnUse], evidence: Mapping[str, TypeEvidence]
    ) -> dict[str, ColumnFormat]:
        """Return the format of each column in `column_uses`, and record its currency."""
        column_formats = {
            name: infer_column_format(name, use, evidence[name], self.format_hints)
            for name, use in column_uses.items()
        }
        for name, column_format in column_formats.items():
            if column_format.currency:
                self.currencies[find_column_index(name, self.column_names)] = column_format.currency
        return column_formats

    def _try_infer_formats(
        self, column_uses: Mapping[str, ColumnUse], evidence: Mapping[str, TypeEvidence]
    ) -> dict[str, ColumnFormat] | None:
        """Return the formats that partial `evidence` implies, or None if inference fails."""
        try:
            return self._infer_formats(column_uses, evidence)
        except PartialOutError:
            return None

    @cached_property
    def _unambiguous_formats(self) -> frozenset[ValueFormat]:
        """The number and date formats that some column of the sample determines unambiguously."""
        sample = self._table.sample
        columns = sample.read_cells(range(min(sample.column_count, MAX_HINT_COLUMNS)))
        value_formats = (
            find_unambiguous_format(
                collect_type_evidence(TextColumn(column, self.get_na_markers(index)), "auto")
            )
            for index, column in columns.items()
        )
        return frozenset(value_format for value_format in value_formats if value_format)
