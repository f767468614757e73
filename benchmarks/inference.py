"""Time covariance estimators and instrumented fits against peers."""

from functools import partial

import numpy as np
import pandas as pd
import pyfixest
from timing import PARTIALOUT, Peer, compare_timings
from workloads import make_panel_data

import partialout as po
from partialout.covariance.bell_mccaffrey import CR2
from partialout.diagnostics.uncertainty.wild_bootstrap import run_wild_bootstrap

STATE_PANEL_FORMULA = "y ~ x + z | state + year"


def make_state_panel(n, seed=1):
    """Return `n` rows of people in 50 states over 20 years, with state-year shocks."""
    rng = np.random.default_rng(seed)
    person, year = np.divmod(np.arange(n), 20)
    state = rng.integers(50, size=n // 20)[person]
    x, z, e = rng.normal(size=(3, n)) + 0.3 * rng.normal(size=(3, 50, 20))[:, state, year]
    return pd.DataFrame({"y": z + e, "x": x, "z": z, "state": state, "year": year, "id": person})


def benchmark_variances(directory):
    frame = make_state_panel(1_000_000)

    def compare_with_fereg(job_name, options, **peer_options):
        compare_timings(job_name, {
            PARTIALOUT: lambda: po.fit(STATE_PANEL_FORMULA, frame, **options).se,
            "fereg": Peer("fereg_peer:compute_se", STATE_PANEL_FORMULA, frame, **peer_options),
        })  # fmt: skip

    compare_with_fereg("1M rows, CR3", {"vcov": "CR3", "cluster": "state"}, vcov={"CRV3": "state"})
    for vcov in ("NW", "DK"):
        hac_arguments = {"time_id": "year", "panel_id": "id", "lag": 2}
        options = {"vcov": vcov, "time": "year", "panel": "id", "lags": 2}
        compare_with_fereg(f"1M rows, {vcov}", options, vcov=vcov, vcov_kwargs=hac_arguments)
    compare_with_fereg(
        "1M rows, the default with cluster, against CR1",
        {"cluster": "state"},
        vcov={"CRV1": "state"},
    )
    compare_with_fereg(
        "1M rows, the default without cluster, against CR1", {}, vcov={"CRV1": "state"}
    )


def benchmark_bootstrap(directory):
    """Time the wild cluster bootstrap, alone and as part of `uncertainty()`, against pyfixest's.

    partialout computes a p-value and a confidence interval, while pyfixest computes only a p-value.
    """
    for n in (2_000, 100_000):
        frame = make_state_panel(n)
        fit = po.fit(STATE_PANEL_FORMULA, frame, cluster="state")
        peer_fit = pyfixest.feols(STATE_PANEL_FORMULA, frame, vcov={"CRV1": "state"})
        peer_implementations = {
            "pyfixest": partial(peer_fit.wildboottest, reps=9999, param="x", seed=1)
        }
        fitted_model = fit._fitted_model
        run_bootstrap = partial(
            run_wild_bootstrap, fitted_model, CR2(fitted_model.sample.structure), 0.95, 9999, 0
        )
        compare_timings(
            f"{n:,} rows, 50 clusters, 9,999 draws",
            {PARTIALOUT: run_bootstrap, **peer_implementations},
        )
        compare_timings(
            f"{n:,} rows, the whole of uncertainty()",
            {PARTIALOUT: fit.uncertainty, **peer_implementations},
        )


def benchmark_instruments(directory):
    formula = "y ~ z | worker + firm + year | x ~ q"
    for network in ("random", "chain", "local"):
        frame = pd.DataFrame(make_panel_data(1_000_000, network, seed=1))
        frame["q"] = frame.x + np.random.default_rng(1).normal(size=len(frame))
        compare_timings(f"1M {network}, one instrument, clustered", {
            PARTIALOUT: lambda data=frame: po.fit(formula, data, cluster="firm").se,
            "fereg": Peer("fereg_peer:compute_se", formula, frame, vcov={"CRV1": "firm"}),
        })  # fmt: skip
