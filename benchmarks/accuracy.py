"""Count the slope's correct digits on NIST's linear least-squares data sets, if present."""

import json
import math
import os
import warnings
from pathlib import Path

import pandas as pd
import pyfixest
import statsmodels.formula.api as smf
from timing import Peer

import partialout as po


def compute_fereg_slope(formula, frame, term):
    with Peer("fereg_peer:compute_slope", formula, frame, term) as peer:
        return peer()


SLOPE_FUNCTIONS = {
    "partialout": lambda formula, frame, x: po.fit(formula, frame).slope,
    "statsmodels": lambda formula, frame, x: smf.ols(formula, frame).fit().params[x],
    "pyfixest": lambda formula, frame, x: pyfixest.feols(formula, frame).coef()[x],
    "fereg": compute_fereg_slope,
}


def benchmark_nist(directory):
    reference_directory = Path(
        os.environ.get("NIST_DIRECTORY", Path(__file__).parents[2] / "shared/reference")
    )
    if not (reference_directory / "nist.json").exists():
        print("Skipped: set NIST_DIRECTORY to a directory with nist.json and nist/*.csv.")
        return
    for case in json.loads((reference_directory / "nist.json").read_text()):
        frame = pd.read_csv(
            reference_directory / "nist" / f"{case['name']}.csv", float_precision="round_trip"
        )
        table_cells = []
        for library, compute_slope in SLOPE_FUNCTIONS.items():
            with warnings.catch_warnings(action="ignore"):
                slope = compute_slope(
                    case["formula"], frame.astype(float), case["formula"].split()[2]
                )
            correct_digit_count = -math.log10(max(abs(slope / case["slope"] - 1), 1e-15))
            table_cells.append(f"{library} {max(correct_digit_count, 0):.1f}")
        print(f"| {case['name']} | {table_cells[0]} | {'; '.join(table_cells[1:])} | |")
