"""Time many specifications against fereg, and flexible adjustment against DoubleML."""

from itertools import combinations

import numpy as np
import pandas as pd
from timing import PARTIALOUT, Peer, compare_timings
from workloads import make_dense_data, make_panel_data

import partialout as po

CONTROLS = [f"z{j}" for j in range(20)]
FORMULA = f"y ~ x + {' + '.join(CONTROLS)}"

# The controls' contribution to both x and y. The true slope is 1.
CONFOUNDING_FUNCTIONS = {
    "Linear": lambda z: z[0] + 0.5 * z[1] - 0.5 * z[2],
    "Square": lambda z: z[0] ** 2 + z[1],
    "Product": lambda z: z[0] * z[1] + z[2],
    "Smooth, additive": lambda z: np.sin(2 * z[0]) + np.exp(z[1] / 2) + np.tanh(z[2]),
    "Steps, additive": lambda z: 1.0 * (z[0] > 0.3) + (z[1] > -1) - (z[2] > 1),
    "Smooth, joint": lambda z: 2 * np.sin(z[0] + z[1]) + z[2],
    "Steps, joint": lambda z: 2.0 * (z[0] > 0) * (z[1] > 0.5) + (z[2] * z[3] > 0),
    "Three-way product": lambda z: z[0] * z[1] * z[2],
}


def benchmark_specifications(directory):
    rng, effect_names = np.random.default_rng(1), ["worker", "firm", "year"]
    frame = pd.DataFrame(make_panel_data(1_000_000, "local", seed=1))
    control_names, absorbed_terms = ["z", *CONTROLS[:5]], " + ".join(effect_names)
    frame = frame.assign(**{control: rng.normal(0.2 * frame.x) for control in control_names[1:]})

    def fit_nested_models():
        formula = f"y ~ x + {' + '.join(control_names)} | {absorbed_terms}"
        fit = po.fit(formula, frame, cluster="firm", base=effect_names)
        return float(fit.specifications().table.se.sum())

    stepwise_peer = Peer(
        "fereg_peer:sum_multiple_estimation_se",
        f"y ~ x + csw0({', '.join(control_names)}) | {absorbed_terms}",
        frame,
        vcov={"CRV1": "firm"},
    )
    compare_timings(
        "Seven nested models, 1M panel, clustered",
        {PARTIALOUT: fit_nested_models, "fereg": stepwise_peer},
    )

    dense_frame, ten_controls = pd.DataFrame(make_dense_data(100_000, 10, seed=1)), CONTROLS[:10]

    def fit_all_subsets():
        fit = po.fit(f"y ~ x + {' + '.join(ten_controls)}", dense_frame, vcov="HC1")
        return float(fit.specifications("all").table.se.sum())

    subsets = (
        subset for subset_size in range(11) for subset in combinations(ten_controls, subset_size)
    )
    formulas = [f"y ~ {' + '.join(['x', *subset])}" for subset in subsets]
    loop_peer = Peer("fereg_peer:sum_separate_se", formulas, dense_frame, vcov="HC1")
    compare_timings(
        "1,024 subsets, 100k rows, HC1", {PARTIALOUT: fit_all_subsets, "fereg": loop_peer}
    )


def make_confounded_data(function_name, n, seed):
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((len(CONTROLS), n))
    x = CONFOUNDING_FUNCTIONS[function_name](z) + rng.standard_normal(n)
    y = x + CONFOUNDING_FUNCTIONS[function_name](z) + rng.standard_normal(n)
    fold_ids = rng.permutation(n) % 5
    return pd.DataFrame({"y": y, "x": x, **dict(zip(CONTROLS, z, strict=True)), "fold": fold_ids})


def make_boosting_learner():
    from lightgbm import LGBMRegressor

    return LGBMRegressor(verbose=-1, random_state=0)


def fit_double_ml(frame, learner):
    from doubleml import DoubleMLData, DoubleMLPLR

    data = DoubleMLData(frame, "y", "x", CONTROLS)
    model = DoubleMLPLR(data, learner, learner, draw_sample_splitting=False)
    fold_masks = [frame.fold.to_numpy() == fold for fold in range(5)]
    model.set_sample_splitting(
        [(np.flatnonzero(~is_test_row), np.flatnonzero(is_test_row)) for is_test_row in fold_masks]
    )
    return float(model.fit().coef[0])


def benchmark_flexible(directory):
    from sklearn.linear_model import Ridge

    frame = make_confounded_data("Smooth, additive", 200_000, seed=1)

    def fit_default_learner():
        po.fit(FORMULA, frame).flexible()

    peer_implementations = {"DoubleML": lambda: fit_double_ml(frame, make_boosting_learner())}
    compare_timings(
        "flexible(), 200k rows, 20 controls",
        {PARTIALOUT: fit_default_learner, **peer_implementations},
    )
    for learner_name, learner in {"LightGBM": make_boosting_learner(), "Ridge": Ridge()}.items():
        implementations = {
            PARTIALOUT: lambda learner=learner: (
                po.fit(FORMULA, frame).flexible(learner, "fold").slope
            ),
            "DoubleML": lambda learner=learner: fit_double_ml(frame, learner),
        }
        compare_timings(f"The same with {learner_name} in both", implementations)


def benchmark_biases(directory, n=200_000):
    """Print the slope errors of the linear fit, `flexible()` and DoubleML for each confounding.

    Each of `CONFOUNDING_FUNCTIONS` gets one sample of `n` rows, so an error includes sampling noise
    of about 1 / sqrt(n) as well as the bias.
    """
    print("\n| Truth | Linear fit | flexible() | DoubleML, LightGBM |\n| --- | --- | --- | --- |")
    for seed, function_name in enumerate(CONFOUNDING_FUNCTIONS):
        frame = make_confounded_data(function_name, n, seed)
        fit = po.fit(FORMULA, frame)
        slopes = fit.slope, fit.flexible().slope, fit_double_ml(frame, make_boosting_learner())
        print(
            f"| {function_name} | {' | '.join(f'{slope - 1:+.3f}' for slope in slopes)} |",
            flush=True,
        )


# With y linear: the power of z in x, whether z is skewed, and the power of z in the noise.
NULL_DESIGNS = {
    "Normal, equal noise": (1, False, 0),
    "x curved in z": (2, False, 0),
    "x curved, noise grows with z": (2, False, 1),
    "Skewed z, noise grows with z": (1, True, 1),
    "Skewed z, x curved, noise grows": (2, True, 1),
}


def benchmark_false_alarms(directory, draw_count=400):
    """Simulate how often flexible() reports a changed slope when y is linear in the controls."""
    row_and_cluster_counts = [(60, 0), (1_000, 0), (600, 12), (600, 50)]
    headings = [f"{n} rows, {count} clusters" for n, count in row_and_cluster_counts]
    print(f"\n| Design | {' | '.join(headings)} |")
    for design_name, (x_exponent, is_skewed, noise_exponent) in NULL_DESIGNS.items():
        rng, false_alarm_rates = np.random.default_rng(0), []
        for n, cluster_count in row_and_cluster_counts:
            false_alarm_count, g = 0, np.arange(n) % max(cluster_count, 1)
            for _ in range(draw_count):
                normal_draws = rng.standard_normal((4, n))
                if cluster_count:
                    normal_draws = (
                        normal_draws + rng.standard_normal((4, cluster_count))[:, g]
                    ) / 2**0.5
                z, u, noise, errors = normal_draws
                z = np.exp(z) / 2 if is_skewed else z
                x = z**x_exponent + u + noise
                y = x + z - u + errors * (0.5 + abs(z)) ** noise_exponent
                data = {"y": y, "x": x, "z": z, "u": u, "g": g}
                fit = po.fit("y ~ x + z + u", data, cluster="g" if cluster_count else None)
                false_alarm_count += fit.flexible().moved
            false_alarm_rates.append(f"{false_alarm_count / draw_count:.1%}")
        print(f"| {design_name} | {' | '.join(false_alarm_rates)} |", flush=True)
