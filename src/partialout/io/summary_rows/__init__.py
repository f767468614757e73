"""Detection of summary rows, such as totals and means, in delimited text and sheets.

`screening` decides cheaply whether a table needs a search. `sums` and `statistics` hold the two
rules, and `detection` applies them to the rows that `batch` parses.
"""
