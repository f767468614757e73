"""Implied regression weights, and the covariate balance and effective sample that they give.

See Chattopadhyay and Zubizarreta (2023), and Aronow and Samii (2016).
"""
