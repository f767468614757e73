"""Estimation of the slope, from a prepared `Sample` to a `FittedModel`.

- Entry points: `fitting`, `residualization`, `iv_stages`, `average_fit`.
- Records: `solution`, `fitted_model`, `slope`, `settings`, `covariates`.
- Estimators: `estimator` (the interface), `ols`, `iv`, `instrument_strength`, `likelihood_ratio`.
- Algebra: `projections`, `submodels`, `equations`, `predictions`, `recentering`.
- Inference: `inference`, `distributions`, `equality_test`, `effect_sizes`, `multiple_testing`.
- Automatic covariance selection: `covariance_selection`, `cluster_candidates`,
  `candidate_evaluation`, `candidate_comparison`, `slope_selection`, `selection_note`,
  `compute_budget`.
- Many columns on the same controls: `factored_controls`, `control_basis`, `column_fit`,
  `pair_design`, `pair_inference`, `incomplete_pairs`.
- Checks and notes: `collinearity`, `precision`, `focal_term`, `event_timing`, `panel_weights`,
  `notes`.
"""
