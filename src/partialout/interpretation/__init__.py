"""The text that describes a fit: its sentences, notes and axis labels.

`labels` names terms and axes, `units` formats slopes, `conclusions` states what a fit shows,
`adjustment` states what adjusting did, `outcome_means` labels the outcome's means, and `notes`
formats the fit's notes.
"""
