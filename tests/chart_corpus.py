"""A chart of every kind that the package draws, built from fits with long names and many groups."""

import numpy as np
import pandas as pd

import partialout as po
from partialout.plotting.options import PLOT_KINDS

LONG_CONTROLS = [
    "Years of experience before joining the company, as reported at the first interview",
    "Most recent performance rating given by the line manager in the annual review",
    "Contracted hours per week, not counting overtime or time on call",
    "Distance from home to the nearest office in kilometres",
]


def make_staff_data(row_count=900):
    rng = np.random.default_rng(0)
    controls = rng.normal(size=(len(LONG_CONTROLS), row_count))
    is_female = rng.random(row_count) < 0.5 + 0.1 * np.tanh(controls[0])
    distance, noise, luck = rng.normal(size=(3, row_count))
    training = 20 + 3 * controls[0] + 2 * distance + luck
    rows = np.arange(row_count)
    store, month = np.divmod(rows, 15)
    salary = np.exp(11 + 0.1 * controls.sum(axis=0) - 0.05 * is_female + 0.1 * noise)
    return pd.DataFrame(
        {
            "salary": salary,
            "gender": np.where(is_female, "Female", "Male"),
            "training": training,
            "distance": distance,
            "age": rng.uniform(20, 65, row_count),
            "promoted": noise + 0.1 * training > 2,
            "arm": rng.choice(["Control", "Mentoring", "Workshop"], row_count),
            "grade": rng.choice([f"Pay grade {letter}" for letter in "ABCDE"], row_count),
            "team": [f"Customer operations {row % 24}" for row in rows],
            "office": [f"Office {row % 50}" for row in rows],
            "store": store,
            "month": month,
            "since": np.where(store % 2, month - 7, -1),
            "refitted": (month >= 3 + store % 14).astype(int),
            **dict(zip(LONG_CONTROLS, controls, strict=True)),
        }
    )


def fit_staff_model(x, y="log(salary)", **keywords):
    controls = " + ".join(f"`{name}`" for name in LONG_CONTROLS)
    return po.fit(f"{y} ~ {x} + {controls}", make_staff_data(), **keywords)


def build_chart_corpus():
    """Return the charts by name. A result's chart is named after its method."""
    data = make_staff_data()
    gap, slope = fit_staff_model("gender"), fit_staff_model("training", "salary")
    short_gap = po.fit("log(salary) ~ gender + age", data)
    short_slope = po.fit("salary ~ training + grade", data.head(120))
    instrumented = po.fit("salary ~ age | training ~ distance", data)
    promotion = po.fit("promoted ~ training + age", data)
    moderated = po.fit("salary ~ training * age + training * grade", data)
    special_fits = {"instrument": instrumented, "shares": promotion, "means": gap}
    special_fits |= {"grid": slope, "marginal": slope}
    results = {
        "three arms": fit_staff_model("arm"),
        "five levels": fit_staff_model("grade", "salary"),
        "many levels": fit_staff_model("team"),
        "event study": po.fit("salary ~ C(since) | store + month", data, contrast=(2, -1)),
        "sensitivity": slope.sensitivity(),
        "shape": slope.shape(),
        "decompose": gap.decompose(),
        "influence": short_slope.influence(),
        "by": gap.by("grade"),
        "by 24 groups": short_gap.by("team"),
        "by 50 groups": short_gap.by("office"),
        "simple slopes": moderated.compute_simple_slopes("age"),
        "simple slopes by level": moderated.compute_simple_slopes("grade"),
        "balance": gap.balance(),
        "panel balance": po.fit("salary ~ refitted | store + month", data).balance(),
        "uncertainty": gap.uncertainty(draws=99),
        "specifications": gap.specifications(),
        "specification curve": gap.specifications("all"),
        "compare": po.compare({"Full": gap, "Short": short_gap, "Training": slope}),
        "flexible": short_gap.flexible(),
        "summary": slope.summary(),
        "steps": short_slope.steps(),
        "correlations": po.compute_partial_correlations(data, ["salary", *LONG_CONTROLS], "age"),
        "scenario": po.scenario("collider"),
    }
    many_slopes = po.fit_slopes(
        data, ["salary", "training", *LONG_CONTROLS], ["age", "distance"], "grade"
    )
    return {
        **{
            f"slopes {kind}": many_slopes.build_chart(kind)
            for kind in ("forest", "compare", "volcano")
        },
        **{
            f"{kind} plot": special_fits.get(kind, short_slope).build_chart(kind)
            for kind in PLOT_KINDS
            if kind != "3d"
        },
        "labeled points": short_slope.build_chart("residual", color="grade", label="team"),
        **{name: result.build_chart() for name, result in results.items()},
    }
