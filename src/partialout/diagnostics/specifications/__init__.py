"""Specification curve analysis: the slope under several sets of covariates, or of several fits."""
