"""Gelbach's (2016) decomposition: each covariate's contribution to raw minus adjusted slope."""
