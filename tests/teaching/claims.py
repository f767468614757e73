"""Checks of the explorer's preset sentences and the scenarios' verdicts against a sample."""

import math
import re

import numpy as np
from scipy import stats


def list_covering_slopes(data, effect):
    """Return the slopes ("raw", "adjusted") whose classical 95% interval contains `effect`."""
    covering_slopes = []
    for kind, columns in {"raw": "x", "adjusted": "xz"}.items():
        design = np.column_stack([*(data[name] for name in columns), np.ones(len(data))])
        coefficients, (residual_ss,), *_ = np.linalg.lstsq(design, data["y"])
        df = len(data) - design.shape[1]
        se = math.sqrt(residual_ss / df * np.linalg.inv(design.T @ design)[0, 0])
        if abs(coefficients[0] - effect) <= stats.t.ppf(0.975, df) * se:
            covering_slopes.append(kind)
    return covering_slopes


def parse_slope_kinds(phrase):
    """Return the slopes ("raw", "adjusted") that `phrase` refers to."""
    if re.search(r"\b([Bb]oth|either)\b", phrase):
        return ["raw", "adjusted"]
    return re.findall("raw|adjusted", phrase)


def parse_covering_slopes(verdict):
    """Return the slopes whose interval contains the true effect, according to `verdict`."""
    return parse_slope_kinds(
        re.match(r"In this sample, (.*?) contains? the true effect", verdict)[1]
    )


def is_slope_unchanged(fit):
    """Return whether the adjusted slope of `fit` equals its raw slope, up to rounding error."""
    return math.isclose(fit.slope, fit.raw.slope, rel_tol=1e-9)


def are_slopes_insignificant(fit):
    """Return whether the raw and the adjusted slope of `fit` are both within 3 SEs of zero."""
    return abs(fit.slope) < 3 * fit.se and abs(fit.raw.slope) < 3 * fit.raw.se


PRESET_CLAIMS = {
    "Strengthens": lambda fit: 0 < fit.raw.slope < fit.slope / 2,
    "Weakens": lambda fit: 0 < fit.slope < 0.75 * fit.raw.slope,
    "Reverses": lambda fit: fit.raw.slope < -2 * fit.raw.se and fit.slope > 2 * fit.se,
    "Unrelated z, up": is_slope_unchanged,
    "Unrelated z, down": is_slope_unchanged,
    "Nothing related": lambda fit: is_slope_unchanged(fit) and math.isclose(fit.variation_left, 1),
    "Only narrows x": lambda fit: (
        are_slopes_insignificant(fit) and math.isclose(fit.variation_left, 0.36)
    ),
}
