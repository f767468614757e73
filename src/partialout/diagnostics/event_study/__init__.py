"""The summary of an event study, which the fit's sentence and the levels diagnostic show."""
