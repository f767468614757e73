"""Readers and writers of data files. Only the requested columns are read and typed.

`readers.FILE_FORMATS` maps each format to its reader, a `table.TableFile`. `writers` and
`stata_writer` use only that interface, and write through `atomic_write`.

Delimited text goes from `file_content` (bytes) through `record_splitting` (rows, found with
`byte_bitmap` and checked by `field_validation`) and `text_table` (data rows) to `text_blocks`
(cells). `delimited` then types each column with `text_column`, `value_parsers`, `type_inference`
and `column_formats`. `spreadsheets` gets typed cells from `workbook` and their formatting from
`spreadsheet_formats`; `spreadsheet_columns` infers the type of text cells only. Both readers find
the header with `table_layout` and the data rows with `exclusions` and `summary_rows`.

`arrow` reads Parquet and Arrow, and `statistical_packages` reads Stata, SPSS and SAS.
"""
