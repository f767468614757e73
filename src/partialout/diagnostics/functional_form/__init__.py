"""Sensitivity of the slope to the controls' functional form.

The model is refitted with a basis expansion of the controls (series regression), or with a
cross-fitted learner (double machine learning for the partially linear model).
"""
