"""Data sources, which supply the input's rows as chunks and merge the results computed from them.

`base` defines the interface. The in-memory sources are in `memory`, `frames`, `file` and
`partition`; the streamed ones are in `streaming`, `local_streams`, `parquet` and `dask`. `columns`
and `objects` convert columns, `derived` computes date parts and normalized labels, and
`level_encoding` and `dictionaries` assign group codes.
"""
