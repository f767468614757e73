"""`Fit.flexible`: detection of a misspecified form, its false positive rate, and cross-fitting."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer
from sklearn.tree import DecisionTreeRegressor

import partialout as po

NONLINEAR_CONFOUNDERS = {
    "a curve in z": lambda data: data.z**2,
    "z × u": lambda data: 2 * data.z * data.u,
    "code as categories": lambda data: 3.0 * (data.code % 2),
    "u × sex": lambda data: 3 * data.u * (data.sex == "m"),
}
LINEAR_FORMULA = "y ~ x + z + u + code + sex"


def simulate_confounded_data(confounder_name="a curve in z", row_count=600, seed=0):
    """Return a frame in which the confounder `confounder_name` is added to both x and y.

    The true slope of y on x is 0.
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["z", "u", "x", "y"]).assign(
        code=rng.integers(1, 13, row_count),
        sex=rng.choice(["f", "m"], row_count),
        firm=rng.integers(40, size=row_count),
        w=rng.lognormal(0, 0.5, row_count),
        times=rng.integers(1, 4, row_count),
        fold=rng.integers(3, size=row_count),
        arm=rng.choice(["a", "b", "c"], row_count),
    )
    confounder = NONLINEAR_CONFOUNDERS[confounder_name](frame)
    return frame.assign(x=frame.x + confounder, y=frame.y + confounder)


@pytest.mark.parametrize("confounder_name", NONLINEAR_CONFOUNDERS)
def test_omitted_term_is_detected_and_advice_reproduces_slope(confounder_name):
    frame = simulate_confounded_data(confounder_name)
    result = po.fit(LINEAR_FORMULA, frame, vcov="HC1").flexible()
    assert result.overturns and result.worry and result.ci[0] < 0 < result.ci[1]
    assert result.sentence.endswith(f"comes from adding {confounder_name}.")
    advised_fit = po.fit(result.advice, frame, vcov="HC1")
    row = result.table.set_index("name").loc[f"With {confounder_name}"]
    assert (row.slope, row.se) == pytest.approx((advised_fit.slope, advised_fit.se), rel=1e-8)
    printed_slope = (
        " ".join(str(result).split()).partition("This model gives ")[2].partition(",")[0]
    )
    assert float(printed_slope) == pytest.approx(advised_fit.slope, abs=1e-3)
    assert not advised_fit.flexible().overturns


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (LINEAR_FORMULA, {"vcov": "iid"}),
        (LINEAR_FORMULA, {"vcov": "HC3", "weights": "w"}),
        (LINEAR_FORMULA, {"vcov": "HC1", "counts": "times", "where": "u > -1.5"}),
        (f"{LINEAR_FORMULA} | firm", {"vcov": "CR1", "cluster": "firm"}),
        (f"{LINEAR_FORMULA} | firm[w]", {"vcov": "CR2", "cluster": "firm"}),
        ("y ~ arm + z + log(w) + code", {"vcov": "HC1", "contrast": ("c", "b")}),
        ("y ~ x + z + I(z**2) + poly(u, 2) + arm + arm:z + x:w", {"vcov": "HC1"}),
        ("y ~ x + z + I(u > 0) + code + sex:z", {"vcov": "HC1"}),
    ],
)
def test_result_formula_reproduces_slope(formula, options):
    frame = simulate_confounded_data()
    frame.loc[::50, "u"] = np.nan
    result = po.fit(formula, frame, **options).flexible()
    fit = po.fit(result.formula, frame, **options)
    assert (result.slope, result.se, *result.ci) == pytest.approx((fit.slope, fit.se, *fit.ci))


def test_result_is_invariant_to_names_units_order_and_streaming(tmp_path):
    frame = simulate_confounded_data()
    expected_result = po.fit(LINEAR_FORMULA, frame, vcov="HC1").flexible()
    transformed_frame = frame.assign(z=1e6 + 1e3 * frame.z).rename(columns={"z": "z (km)"})[::-1]
    controls = ["sex", "code", "u", "z (km)"]
    transformed_result = po.fit(
        y="y", x="x", controls=controls, data=transformed_frame, vcov="HC1"
    ).flexible()
    frame.to_parquet(tmp_path / "rows.parquet")
    streamed_result = po.fit(
        LINEAR_FORMULA, pl.scan_parquet(tmp_path / "rows.parquet"), vcov="HC1"
    ).flexible()
    for result in (transformed_result, streamed_result):
        assert (result.slope, result.se, result.p) == pytest.approx(
            (expected_result.slope, expected_result.se, expected_result.p)
        )
    assert po.fit(transformed_result.formula, transformed_frame).slope == pytest.approx(
        expected_result.slope
    )


def test_false_positive_rate_is_nominal_for_linear_model():
    rejections = []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        z, u, noise, errors = rng.normal(size=(4, 120))
        x = z**2 + u + noise  # Only y must be linear. Its error variance grows with z².
        frame = {"y": x + z - u + errors * (0.3 + z**2), "x": x, "z": z, "u": u}
        rejections.append(po.fit("y ~ x + z + u", frame, vcov="iid").flexible().moved)
    assert sum(rejections) <= 11  # A 5% test exceeds this in under 2% of such sets of draws.


@pytest.mark.parametrize("options", [{"cluster": "six"}, {"vcov": "DK", "time": "six"}], ids=str)
def test_misspecification_is_detected_with_few_clusters(options):
    frame = simulate_confounded_data().assign(six=lambda data: data.firm % 6)
    assert po.fit("y ~ x + z", frame, **options).flexible().overturns


def test_terms_that_determine_x_are_excluded():
    frame = simulate_confounded_data().assign(
        treated=lambda data: data.firm % 2, post=lambda data: 1 * (data.code > 6)
    )
    frame["did"] = frame.treated * frame.post
    result = po.fit("y ~ did + treated + post + z", frame).flexible()
    assert "Adding treated:post would explain did entirely" in result.sentence
    assert po.fit(result.formula, frame).slope == pytest.approx(result.slope)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + sex + arm | firm"])
def test_fit_without_numeric_controls_is_unchanged(formula):
    fit = po.fit(formula, simulate_confounded_data())
    result = fit.flexible()
    assert (result.slope, result.se, result.added) == (fit.slope, fit.se, 0)
    assert not result.worry and "no numeric control" in str(result) and result.plot()


def compute_reference_residuals(frame, learner, target, weights=None):
    """Return the out-of-fold residuals of `target`, from scikit-learn's `cross_val_predict`."""
    features = np.column_stack([frame.z, frame.u, frame.arm == "b", frame.arm == "c"])
    fit_parameters = {} if weights is None else {"sample_weight": weights}
    fold_splitter = PredefinedSplit(frame.fold)
    return target - cross_val_predict(
        learner, features, target, cv=fold_splitter, params=fit_parameters
    )


@pytest.mark.parametrize("weights", [None, "w"])
def test_learner_slope_matches_partialling_out_score(weights):
    frame, learner = simulate_confounded_data(row_count=300), ExtraTreesRegressor(5, random_state=1)
    row_weights = np.ones(300) if weights is None else frame.w.to_numpy()
    x, y = (
        compute_reference_residuals(frame, learner, frame[name].to_numpy(), weights and row_weights)
        for name in "xy"
    )
    slope = (row_weights * x) @ y / ((row_weights * x) @ x)
    result = po.fit("y ~ x + z + u + arm", frame, weights=weights).flexible(learner, "fold")
    assert result.slope == pytest.approx(slope, rel=1e-10)
    assert result.se == pytest.approx(
        np.linalg.norm(row_weights * x * (y - slope * x)) / ((row_weights * x) @ x)
    )
    x_variance = np.average(
        (frame.x - np.average(frame.x, weights=row_weights)) ** 2, weights=row_weights
    )
    assert result.x_r2 == pytest.approx(1 - np.average(x**2, weights=row_weights) / x_variance)
    line = result.plot().findobj(lambda artist: artist.get_gid() == "line")[0]
    assert line.get_ydata()[-1] / line.get_xdata()[-1] == pytest.approx(slope)


def test_learner_with_counts_matches_repeated_rows():
    frame = simulate_confounded_data(row_count=200)
    counts_result = po.fit(LINEAR_FORMULA, frame, counts="times").flexible(Ridge(), "fold")
    repeated_rows_result = po.fit(
        LINEAR_FORMULA, frame.loc[frame.index.repeat(frame.times)]
    ).flexible(Ridge(), "fold")
    assert (counts_result.slope, counts_result.se) == pytest.approx(
        (repeated_rows_result.slope, repeated_rows_result.se)
    )


def test_learner_controls_for_other_levels_of_x():
    frame = simulate_confounded_data(row_count=300)
    features, fold_splitter = frame[["z", "u"]], PredefinedSplit(frame.fold)
    y, *arm_residuals = (
        target - cross_val_predict(Ridge(), features, target, cv=fold_splitter)
        for target in (frame.y, 1.0 * (frame.arm == "b"), 1.0 * (frame.arm == "c"))
    )
    result = po.fit("y ~ arm + z + u", frame, contrast=("c", "a")).flexible(Ridge(), "fold")
    assert result.slope == pytest.approx(np.linalg.lstsq(np.transpose(arm_residuals), y)[0][1])


@pytest.mark.parametrize("cluster", [["firm"], ["firm", "code"]])
def test_folds_do_not_split_clusters(cluster):
    class LeakageCheckingLearner:
        def fit(self, features, target):
            self.train_features = features

        def predict(self, features):
            assert not any(
                np.isin(features[:, column_index], self.train_features[:, column_index]).any()
                for column_index in range(len(cluster))
            )
            prediction_counts.append(len(features))
            return np.zeros(len(features))

    prediction_counts, frame = [], simulate_confounded_data()
    po.fit(f"y ~ x + {' + '.join(cluster)}", frame, cluster=cluster).flexible(
        LeakageCheckingLearner()
    )
    assert sum(prediction_counts) == 2 * len(frame)


def test_seed_determines_folds_and_learner_state():
    fit = po.fit(LINEAR_FORMULA, simulate_confounded_data(row_count=200))
    learner = ExtraTreesRegressor(3)
    first_slope, same_seed_slope, other_seed_slope = (
        fit.flexible(learner, 2, seed).slope for seed in (1, 1, 2)
    )
    assert first_slope == same_seed_slope != other_seed_slope
    assert learner.random_state is None and not hasattr(learner, "estimators_")


def test_learner_must_outpredict_linear_model_to_overturn():
    frame = simulate_confounded_data()
    fit = po.fit("y ~ x + z", frame, weights="w")
    assert fit.flexible(make_pipeline(SplineTransformer(), Ridge(0.01))).overturns
    linear_frame = frame.assign(x=frame.u + 3 * frame.z, y=frame.w + 3 * frame.z)
    underfit_result = po.fit("y ~ x + z", linear_frame).flexible(Ridge(1000))
    assert (
        underfit_result.p < 0.001
        and not underfit_result.worry
        and "the learner's error" in underfit_result.sentence
    )
    # The tree predicts x and y better than the linear model, although y is linear given x.
    nonlinear_frame = frame.assign(x=frame.x + frame.u, y=frame.y + frame.x - frame.z**2 + frame.z)
    tree_result = po.fit("y ~ x + z + u", nonlinear_frame).flexible(
        DecisionTreeRegressor(min_samples_leaf=40)
    )
    assert tree_result.p < 0.05 and not tree_result.moved


def test_classifier_residuals_use_predicted_probabilities():
    frame = simulate_confounded_data().assign(x=lambda data: 5.0 + 2 * (data.x > 1))
    fold_splitter, features = PredefinedSplit(frame.fold), frame[["z", "u"]]
    probabilities = cross_val_predict(
        LogisticRegression(), features, frame.x, cv=fold_splitter, method="predict_proba"
    )
    x_residuals = frame.x - probabilities @ [5, 7]
    y_residuals = frame.y - cross_val_predict(Ridge(), features, frame.y, cv=fold_splitter)
    result = po.fit("y ~ x + z + u", frame).flexible((Ridge(), LogisticRegression()), "fold")
    assert result.slope == pytest.approx(x_residuals @ y_residuals / (x_residuals @ x_residuals))


@pytest.mark.parametrize(
    ("formula", "options", "arguments", "code", "fragments"),
    [
        ("y ~ x + z | firm", {}, [Ridge()], "learner_with_fixed_effects", ["firm"]),
        ("y ~ x", {}, [Ridge()], "no_controls", []),
        ("y ~ x * z", {}, [Ridge()], "control_derived_from_x", ["x:z"]),
        ("y ~ x + C(firm)", {"cluster": "firm"}, [Ridge()], "control_nested_in_clusters", ["firm"]),
        ("y ~ z | x ~ u", {}, [], "unsupported_with_instruments", []),
        (LINEAR_FORMULA, {"cluster": "firm"}, [Ridge(), "fold"], "folds_split_clusters", ["firm"]),
        (LINEAR_FORMULA, {"cluster": "arm"}, [Ridge()], "too_many_folds", ["3 clusters"]),
        (
            LINEAR_FORMULA,
            {"weights": "w"},
            [KNeighborsRegressor()],
            "learner_without_weights",
            ["sample_weight"],
        ),
        (LINEAR_FORMULA, {}, [LinearRegression], "invalid_learner", ["LinearRegression()"]),
        (LINEAR_FORMULA, {}, ["forest"], "invalid_learner", ["fit(X, y)"]),
        (LINEAR_FORMULA, {}, [LogisticRegression()], "classifier_for_continuous_target", []),
        (LINEAR_FORMULA, {}, [Ridge(), 1], "invalid_parameter", ["folds", ">= 2"]),
        (LINEAR_FORMULA, {}, [Ridge(), 5, -1], "invalid_parameter", ["seed"]),
        (LINEAR_FORMULA, {}, [None, 3], "missing_required_parameter", ["folds", "learner"]),
    ],
)
def test_invalid_arguments_are_rejected(formula, options, arguments, code, fragments):
    with raises_error(code, *fragments):
        po.fit(formula, simulate_confounded_data(row_count=200), **options).flexible(*arguments)


def test_matches_doubleml_for_folds_with_equal_cluster_counts():
    """Compare with the values of DoubleML 0.11.4's DoubleMLPLR, for equal learners and folds."""
    frame = po.example("gapminder").to_pandas()
    country_codes = pd.factorize(frame.country.astype(str), sort=True)[0]
    frame = frame.assign(equal=country_codes % 2, unequal=1 * (country_codes % 4 == 0))
    formula = "lifeExp ~ log(gdpPercap) + log(pop) + year"
    unclustered_result = po.fit(formula, frame, vcov="HC1").flexible(LinearRegression(), "unequal")
    assert (unclustered_result.slope, unclustered_result.se) == pytest.approx(
        (7.9189398156, 0.1326838630)
    )

    fit = po.fit(formula, frame, vcov="CR1", cluster="country")
    result = fit.flexible(LinearRegression(), "equal")
    small_sample_correction = 142 / 141 * 1703 / 1704
    assert (result.slope, result.se) == pytest.approx(
        (7.7095359020, 0.3508532241 * small_sample_correction**0.5)
    )
    # DoubleML gives 8.1506 here: it divides each fold's scores by the fold's cluster count.
    assert fit.flexible(LinearRegression(), "unequal").slope == pytest.approx(
        unclustered_result.slope
    )


def test_flexible_returns_public_result_classes():
    fit = po.fit(LINEAR_FORMULA, simulate_confounded_data(row_count=200))
    assert type(fit.flexible()) is po.BasisExpansionResult
    assert type(fit.flexible(Ridge())) is po.CrossFittedResult
