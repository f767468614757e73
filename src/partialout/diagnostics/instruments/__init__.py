"""The check of an instrumented fit's first stage, which the report and the app show."""
