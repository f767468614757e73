"""Tests of a fit's plots, whose marks are compared with regressions on explicit dummies."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from error_assertions import raises_error
from matplotlib.figure import Figure
from references import REFERENCE_CASES, build_case_arguments, build_dummies, fit_explicit_design
from scipy.special import stdtrit

import partialout as po
from partialout.plotting.compute.color_encoding import MAX_COLOR_CATEGORIES
from partialout.rendering import charts
from partialout.rendering.charts import Annotation, Density, Line, PointLabels, Points
from partialout.sample import preparation

SCATTER_KINDS = ["overlay", "residual", "compare", "marginal", "stages", "grid"]
MODEL_ARGUMENTS_BY_NAME = {
    "plain": ("y ~ x + z + v", {"vcov": "iid"}),
    "weights": ("y ~ x + z + v", {"weights": "w", "vcov": "HC3"}),
    "all": (
        "y ~ x + z + v | firm + year",
        {"weights": "w", "cluster": "town", "vcov": "CR1", "level": 0.9},
    ),
}


def make_panel_data(row_count=240, seed=0):
    """Return a firm-year panel with heteroskedastic errors and two missing values of z."""
    rng = np.random.default_rng(seed)
    firm = np.arange(row_count) % 12
    year = rng.integers(0, 5, row_count)
    z, v = rng.normal(size=(2, row_count))
    x = z + firm / 6 + rng.normal(size=row_count) + 10
    frame = pd.DataFrame({"x": x, "z": z, "v": v, "firm": firm, "year": year})
    frame["y"] = 1.5 * x - 3 * z + v + year + rng.normal(size=row_count) * (1 + abs(z))
    frame["w"], frame["town"] = rng.uniform(0.2, 4, row_count), rng.integers(0, 15, row_count)
    frame["name"] = [f"row {i}" for i in range(row_count)]
    frame["kind"] = np.where(z > 0, "hi", "lo")
    frame.loc[[3, 50], "z"] = np.nan
    return frame


def build_chart(fit, kind="overlay", **options):
    return fit.build_chart(kind, **options)


def get_mark(chart, gid, panel_index=0):
    """Return the only mark with the id `gid` in the panel at `panel_index`."""
    (mark,) = (
        candidate_mark
        for candidate_mark in chart.panels[panel_index].marks
        if getattr(candidate_mark, "gid", None) == gid
    )
    return mark


def read_slope_and_bounds(ax, gid):
    """Return [slope, low, high, low, high] for the line with the id `gid` on `ax`.

    `low` and `high` are the asymptotic slopes of the edges of the line's band.
    """
    (line,) = (line for line in ax.lines if line.get_gid() == gid)
    (x0, y0), (x1, y1) = line.get_xydata()
    (band,) = (collection for collection in ax.collections if collection.get_gid() == f"{gid}-band")
    x, y = np.unique(band.get_paths()[0].vertices, axis=0).T
    slope = (y1 - y0) / (x1 - x0)
    # The squared margin is quadratic in x, and its leading coefficient is the slope's squared
    # margin.
    margin = np.polyfit(x, (y - y0 - slope * (x - x0)) ** 2, 2)[0] ** 0.5
    return [slope, *[slope - margin, slope + margin] * 2]


def compute_reference_slope_and_bounds(frame, model_name, column, is_adjusted):
    """Return the expected slope of y on `column` and its confidence limits, from explicit dummies.

    The result is `pytest.approx([slope, low, high, low, high])`, in the order of
    `read_slope_and_bounds`.
    """
    formula, options = MODEL_ARGUMENTS_BY_NAME[model_name]
    frame = frame.dropna()
    controls = [frame[name] for name in ("x", "z", "v") if name != column and is_adjusted]
    controls += [build_dummies(frame.firm, frame.year)] if is_adjusted and "|" in formula else []
    weights = frame.w if "weights" in options else None
    clusters = [frame.town] if "cluster" in options else []
    slope, se, rank = fit_explicit_design(
        frame.y, frame[column], controls, weights, options.get("vcov", "iid"), clusters
    )
    df = frame.town.nunique() - 1 if clusters else len(frame) - rank
    margin = se * stdtrit(df, (1 + options.get("level", 0.95)) / 2)
    return pytest.approx([slope, *[slope - margin, slope + margin] * 2], rel=1e-8)


@pytest.mark.parametrize("model_name", MODEL_ARGUMENTS_BY_NAME)
@pytest.mark.parametrize(
    ("kind", "expected_lines"),
    [
        ("overlay", [(0, "raw", "x"), (0, "adjusted", "x")]),
        ("residual", [(0, "adjusted", "x")]),
        ("compare", [(0, "raw", "x"), (1, "adjusted", "x")]),
        ("stages", [(0, "raw", "x"), (1, "adjusted", "x"), (4, "adjusted", "x")]),
        ("marginal", [(0, "raw", "x"), (1, "raw", "z"), (2, "raw", "v")]),
        ("grid", [(0, "adjusted", "x"), (1, "adjusted", "z"), (2, "adjusted", "v")]),
    ],
)
def test_line_and_band_match_reference_slope_and_interval(kind, expected_lines, model_name):
    frame, (formula, options) = make_panel_data(), MODEL_ARGUMENTS_BY_NAME[model_name]
    fit = po.fit(formula, frame, **options)
    axes = fit.plot(kind).axes
    for panel_index, gid, column in expected_lines:
        assert read_slope_and_bounds(axes[panel_index], gid) == compute_reference_slope_and_bounds(
            frame, model_name, column, gid == "adjusted"
        )
        if column == "x":
            reported_estimate = fit if gid == "adjusted" else fit.raw
            assert read_slope_and_bounds(axes[panel_index], gid) == pytest.approx(
                [reported_estimate.slope, *reported_estimate.ci * 2]
            )


@pytest.mark.parametrize("add_mean", [False, True])
def test_each_line_is_least_squares_fit_of_its_points(add_mean):
    formula, options = MODEL_ARGUMENTS_BY_NAME["all"]
    chart = build_chart(po.fit(formula, make_panel_data(), **options), "grid", add_mean=add_mean)
    for panel_index in range(3):
        points = get_mark(chart, "adjusted-points", panel_index)
        line = get_mark(chart, "adjusted", panel_index)
        coefficients = np.polyfit(points.x, points.y, 1, w=np.sqrt(points.weights))
        assert np.polyval(coefficients, line.x) == pytest.approx(line.y)
    rows = make_panel_data().dropna()
    expected_mean = np.average(rows.y, weights=rows.w) * add_mean
    assert np.average(points.y, weights=points.weights) == pytest.approx(expected_mean, abs=1e-9)


@pytest.mark.parametrize("control", ["z", "v"])
def test_plane_is_least_squares_fit_of_its_points(control):
    formula, options = MODEL_ARGUMENTS_BY_NAME["all"]
    fit = po.fit(formula, make_panel_data(), **options)
    points, plane, _ = fit.plot3d(control).data
    sqrt_weights = np.sqrt(make_panel_data().dropna().w.to_numpy())
    design = np.c_[np.ones(fit.n), points.x, points.y] * sqrt_weights[:, None]
    intercept, x_slope, control_slope = np.linalg.lstsq(design, np.array(points.z) * sqrt_weights)[
        0
    ]
    assert x_slope == pytest.approx(fit.slope, rel=1e-4)
    expected_heights = intercept + np.add.outer(
        control_slope * np.array(plane.y), x_slope * np.array(plane.x)
    )
    assert np.array(plane.z) == pytest.approx(expected_heights, abs=1e-3)


@pytest.mark.parametrize(
    "case",
    [case for case in REFERENCE_CASES if "slope" in case["expect"]],
    ids=lambda case: case["name"],
)
def test_every_reference_case_renders_every_scatter_kind(case, tmp_path):
    fit = po.fit(**build_case_arguments(case))
    for kind in SCATTER_KINDS:
        chart = build_chart(fit, kind, bins=4, top=1 if kind == "residual" else None)
        charts.save_chart(chart, tmp_path / "chart.html")
    chart = build_chart(fit, "residual")
    line = get_mark(chart, "adjusted")
    annotation_text = chart.panels[0].get_marks(Annotation)[0].lines[0]
    assert np.diff(line.y) / np.diff(line.x) == pytest.approx(case["expect"]["slope"], rel=1e-6)
    has_band = bool(chart.panels[0].get_marks(charts.Band))
    assert has_band == np.isfinite(fit.se) == ("no standard error" not in annotation_text)


def test_tied_values_share_a_bin():
    case = next(case for case in REFERENCE_CASES if case["name"] == "mass_points")
    chart = build_chart(po.fit(**build_case_arguments(case)), bins=case["bins"])
    bin_markers, expected_bins = get_mark(chart, "adjusted-bins"), case["expect"]["bins"]
    row_counts = [int(text.split()[0]) for text in bin_markers.hover]
    assert (
        sum(row_counts) == 60
        and min(row_counts) > 0
        and row_counts[0] == expected_bins["zero_count"]
    )
    assert (bin_markers.x[0], bin_markers.y[0]) == pytest.approx(
        (0, expected_bins["zero_mean_y"]), abs=1e-10
    )
    assert f"{len(row_counts)} bins, not 10" in chart.panels[0].get_marks(Annotation)[-1].lines[0]


@pytest.mark.parametrize("positive_count", [3, 70, 97])
def test_binary_x_has_one_bin_per_value(positive_count):
    data = {"x": np.arange(100) < positive_count, "y": np.sin(np.arange(100.0))}
    bin_markers = get_mark(build_chart(po.fit("y ~ x", data), bins=2), "adjusted-bins")
    assert bin_markers.x == pytest.approx([0, 1], abs=1e-12)


def test_bins_are_weighted_means_of_the_residuals():
    fit = po.fit("y ~ x + z | firm", make_panel_data(), weights="w")
    bin_markers = get_mark(build_chart(fit, "residual", bins=7), "adjusted-bins")
    residuals = fit.residuals().assign(w=make_panel_data().w).dropna()
    bin_groups = [group for _, group in residuals.groupby(pd.qcut(residuals.x, 7))]
    expected_means = [
        np.average(group[["x", "y"]], axis=0, weights=group.w) for group in bin_groups
    ]
    assert np.c_[bin_markers.x, bin_markers.y] == pytest.approx(np.array(expected_means))
    assert bin_markers.label == "Weighted means of the residuals in quantile bins"


def test_labeled_rows_have_largest_leave_one_out_changes():
    frame = make_panel_data(70).dropna()
    fit = po.fit("y ~ x + z | firm", frame, weights="w")
    slope_changes = {}
    for index, name in frame.name.items():
        remaining_rows = frame.drop(index)
        slope_changes[name] = abs(
            fit_explicit_design(
                remaining_rows.y,
                remaining_rows.x,
                [remaining_rows.z, build_dummies(remaining_rows.firm)],
                remaining_rows.w,
            )[0]
            - fit.slope
        )
    (labels,) = build_chart(fit, label="name").panels[0].get_marks(PointLabels)
    assert list(labels.texts) == sorted(slope_changes, key=slope_changes.get, reverse=True)[:5]


def test_colors_stay_aligned_with_dropped_rows_and_missing_values():
    frame = make_panel_data()
    frame.loc[7, "kind"] = None
    fit = po.fit("y ~ x + z", frame)
    color_scale = get_mark(build_chart(fit, color="kind"), "adjusted-points").color_scale
    used_rows = frame.dropna(subset="z")
    assert [
        [*color_scale.names, color_scale.other_label][code] for code in color_scale.codes
    ] == list(used_rows.kind.fillna("missing"))
    assert get_mark(build_chart(fit, color="v"), "raw-points").color_scale.values == pytest.approx(
        used_rows.v
    )
    assert (
        get_mark(build_chart(fit, color="name"), "raw-points").color_scale.other_label
        == "231 others"
    )


def test_density_counts_are_independent_of_block_size(monkeypatch):
    frame = make_panel_data(30_000)
    densities = []
    for chunk_row_count in (32_768, 960):
        monkeypatch.setattr(
            preparation,
            "compute_rows_per_chunk",
            lambda *_, chunk_row_count=chunk_row_count: chunk_row_count,
        )
        fit = po.fit("y ~ x + z", frame, weights="w")
        densities.append(get_mark(build_chart(fit, "residual", color="kind"), "adjusted-points"))
    residuals, density = fit.residuals().assign(w=frame.w).dropna(), densities[0]
    extent = [density.x_range, density.y_range]
    expected_counts = np.histogram2d(
        residuals.x, residuals.y, density.counts.shape, extent, weights=residuals.w
    )[0]
    assert expected_counts.sum() == pytest.approx(residuals.w.sum())
    for density in densities:
        assert density.counts == pytest.approx(expected_counts)
    cell_markers = build_chart(fit, "3d", color="v").points
    assert cell_markers.weights.sum() == pytest.approx(residuals.w.sum())


def test_outlier_is_trimmed_from_density_and_reported():
    frame = make_panel_data(20_000)
    frame.loc[0, "y"] = 1e9
    fit = po.fit("y ~ x + z", frame)
    chart = build_chart(fit, "marginal", terms="x", caption=False)
    density = get_mark(chart, "raw-points")
    assert density.counts.sum() == fit.n - 1 and density.counts.max() < fit.n / 100
    assert "1 row lies beyond the frame" in chart.caption
    ax = Figure().subplots()
    fit.plot("marginal", terms="x", ax=ax)
    assert any("1 row lies beyond" in text.get_text() for text in ax.texts)
    assert get_mark(build_chart(fit, trim=False), "raw-points").counts.sum() == fit.n


def test_rare_treatment_level_is_not_trimmed_from_density():
    frame = make_panel_data(20_000).assign(x=lambda rows: (rows.index % 400 == 0) * 1)
    fit = po.fit("y ~ x + z", frame)
    assert [density.counts.sum() for density in build_chart(fit).panels[0].get_marks(Density)] == [
        fit.n,
        fit.n,
    ]
    rare_markers = [
        points for points in build_chart(fit).panels[0].get_marks(Points) if points.gid == "rare"
    ]
    assert [len(points.x) for points in rare_markers] == [50, 50]


def test_constant_outcome_renders_as_points_and_as_density():
    for row_count in (100, 6_000):
        chart = build_chart(po.fit("y ~ x + z", make_panel_data(row_count).assign(y=2.5)))
        assert get_mark(chart, "adjusted").y == pytest.approx([2.5, 2.5])
        assert len(charts.to_matplotlib(chart).axes) == 1


def test_categorical_terms_get_level_ticks_and_one_panel_per_dummy():
    chart = build_chart(po.fit("y ~ kind + x", make_panel_data()), "marginal")
    assert chart.panels[0].x_ticks == [(0, "hi"), (1, "lo")]
    assert len(build_chart(po.fit("y ~ x + C(year)", make_panel_data()), "grid").panels) == 5


def test_points_false_draws_only_bins_and_lines():
    chart = build_chart(po.fit("y ~ x + z", make_panel_data()), "compare", points=False, bins=6)
    assert [len(points.x) for panel in chart.panels for points in panel.get_marks(Points)] == [6, 6]
    assert all(len(panel.get_marks(Line)) == 1 for panel in chart.panels)


def test_text_overrides_apply_on_user_axes():
    figure = Figure()
    ax = figure.subplots()
    assert (
        po.fit("y ~ x + z", make_panel_data()).plot(ax=ax, title="$a", x_label="_b", y_label="<c")
        is figure
    )
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == ("$a", "_b", "<c")


@pytest.mark.parametrize(("row_count", "kind"), [(5_000, "stages"), (1_000_000, "overlay")])
def test_svg_file_is_under_one_megabyte(tmp_path, row_count, kind):
    x, z, y, w = np.random.default_rng(0).uniform(size=(4, row_count))
    fit = po.fit("y ~ x + z", {"y": y, "x": x, "z": z, "w": w}, weights="w")
    fit.plot(kind, color="z").savefig(tmp_path / "a.svg")
    assert (tmp_path / "a.svg").stat().st_size < 1_000_000


@pytest.mark.parametrize(
    ("kind", "options", "code", "fragments", "parameter"),
    [
        ("overlya", {}, "invalid_parameter", ["overlya", "overlay", "residual"], "kind"),
        ("3d", {}, "interactive_plot_kind", ["plot3d()"], None),
        ("overlay", {"bins": 2.5}, "invalid_parameter", ["2.5"], "bins"),
        ("overlay", {"color": "knid"}, "unknown_column", ["'kind'"], None),
        ("overlay", {"label": ["a"]}, "invalid_parameter", ["['a']"], "label"),
        ("residual", {"terms": "z"}, "option_not_applicable", ["terms", "marginal", "grid"], None),
        ("grid", {"terms": "q"}, "unknown_term", ["'q'", "'x'", "'z'"], None),
        ("grid", {"terms": []}, "invalid_parameter", [], "terms"),
    ],
)
def test_invalid_options_raise_errors_that_name_the_fix(kind, options, code, fragments, parameter):
    with raises_error(code, *fragments, parameter=parameter):
        po.fit("y ~ x + z", make_panel_data()).plot(kind, **options)


def test_palette_has_one_color_per_encoded_category():
    assert len(set(charts.palette.CATEGORY_COLORS)) == MAX_COLOR_CATEGORIES


def test_3d_plot_without_controls_raises():
    with raises_error("no_controls"):
        po.fit("y ~ x | firm", make_panel_data()).plot3d()


@pytest.mark.parametrize("slope_x", [-3, 0, 2])
@pytest.mark.parametrize("slope_z", [-2, 0, 2])
def test_3d_plot_has_residual_segments_and_camera_above_plane(slope_x, slope_z):
    figure = po.visualize(slope_x, slope_z, 0.8, "3d")
    rows = po.simulate(slope_x, slope_z, 0.8)
    design = np.c_[np.ones(len(rows)), rows["x"], rows["z"]]
    coefficients = np.linalg.lstsq(design, rows["y"].to_numpy())[0]
    segment_heights = np.array(figure.data[2].z, float).reshape(-1, 3)
    np.testing.assert_allclose(
        segment_heights[:, :2], np.c_[rows["y"], design @ coefficients], atol=1e-4
    )
    scene = figure.layout.scene
    camera_position = np.array([scene.camera.eye[axis] for axis in "xyz"])
    camera_position *= [*np.ptp(design[:, 1:], axis=0), np.ptp(scene.zaxis.range)]
    assert camera_position[2] > coefficients[1:] @ camera_position[:2]


def test_date_axes_have_date_tick_labels(tmp_path):
    frame = make_panel_data().assign(day=pd.date_range("2001-03-01", periods=240, freq="7D"))
    fit, expected_years = po.fit("y ~ day + z", frame), ["2002", "2003", "2004", "2005"]

    def get_texts(labels):
        return [label.get_text() for label in labels]

    raw_axes, residual_axes = fit.plot("compare", color="day").axes
    assert raw_axes.get_xlabel() == "day"
    assert residual_axes.get_xlabel() == "day (days), residual"
    assert get_texts(raw_axes.get_xticklabels())[-4:] == expected_years
    assert raw_axes.get_xticks()[-1] == np.datetime64("2005-01-01").astype(int)
    assert get_texts(raw_axes.child_axes[0].get_yticklabels()) == expected_years
    assert "2003-01" in get_texts(fit.shape().plot().axes[0].get_xticklabels())
    date_outcome_axes = po.fit("day ~ x", frame).plot().axes[0]
    assert set(expected_years) <= {
        text[:4] for text in get_texts(date_outcome_axes.get_yticklabels())
    }
    page_texts = ElementTree.fromstring(charts.render_inline_svg(build_chart(fit))).itertext()
    assert set(expected_years) <= {text[:4] for text in page_texts}
    figure_3d = fit.plot3d(color="day")
    assert list(figure_3d.layout.scene.xaxis.ticktext) == expected_years
    assert list(figure_3d.data[-1].marker.colorbar.ticktext) == expected_years
    assert "since 1970" not in fit.report(tmp_path / "page.html").read_text(encoding="utf-8")


def test_unit_follows_comma_when_name_ends_in_parentheses():
    frame = make_panel_data().rename(columns={"y": "pay (net)"})
    fit = po.fit(data=frame, y="pay (net)", x="x", x_unit="hour", y_unit="euros")
    (plot_panel,) = build_chart(fit).panels
    assert (plot_panel.x_label, plot_panel.y_label) == ("x (hour)", "pay (net), euros")


def test_missing_color_value_is_gray_in_3d_plot():
    frame = po.simulate(1, 1, 0.5, n=30).to_pandas()
    frame["c"] = frame.z.mask(frame.index == 4)
    figure = po.fit("y ~ x + z", frame).plot3d(color="c")
    (points,) = (
        trace
        for trace in figure.data
        if getattr(trace, "mode", "") == "markers" and len(trace.x) == 30
    )
    assert [i for i, color in enumerate(points.marker.color) if isinstance(color, str)] == [4]


def test_classical_raw_band_matches_r_predict():
    # predict(lm(y ~ x), data.frame(x = range(x)), interval = "confidence") on the five students.
    band = get_mark(
        build_chart(po.fit("y ~ x + z", po.example("students"), vcov="iid")), "raw-band"
    )
    assert np.r_[band.low[[0, -1]], band.high[[0, -1]]] == pytest.approx(
        [8.42322, 24.42322, 35.57678, 51.57678], abs=1e-6
    )


@pytest.mark.parametrize("vcov", ["iid", "HC1", "HC3", "CR1", "CR2", "CR3"])
def test_band_is_confidence_interval_of_fitted_value(vcov):
    frame, options = make_panel_data().dropna(), {"vcov": vcov, "weights": "w"}
    options |= {"cluster": "town"} if "CR" in vcov else {}
    fit = po.fit("y ~ x + z", frame, **options)
    chart = build_chart(fit)
    for gid, formula, slope in (
        ("raw", "y ~ x", fit.raw),
        ("adjusted", "y ~ x + z", fit._fitted_model.adjusted_slope),
    ):
        band = get_mark(chart, f"{gid}-band")
        for index in (0, 17):
            # The height at a point is the intercept once the origin is moved there.
            shifted_frame = frame.assign(
                x=frame.x - band.x[index],
                z=frame.z - np.average(frame.z, weights=frame.w),
            )
            intercept = po.fit(formula, shifted_frame, **options).summary().table.iloc[0]
            expected_bounds = (
                intercept.estimate + np.array([-1, 1]) * slope.critical_value * intercept.se
            )
            assert [band.low[index], band.high[index]] == pytest.approx(expected_bounds)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "firm", "vcov": "CR1"},
        {"cluster": "firm", "vcov": "CR2"},
        {"vcov": "DK", "time": "year"},
    ],
)
def test_band_width_is_positive_with_cluster_fixed_effects(options):
    frame = make_panel_data().dropna()
    band = get_mark(
        build_chart(po.fit("y ~ x + z | firm + year", frame, **options)), "adjusted-band"
    )
    assert (band.high - band.low).min() > 0.05


def test_raw_scatter_is_residualized_on_base_covariates():
    formula, options = MODEL_ARGUMENTS_BY_NAME["all"]
    fit = po.fit(formula, make_panel_data(), base=["z", "firm"], **options)
    chart = build_chart(fit, "compare")
    base_residuals = po.fit("y ~ x + z | firm", make_panel_data(), **options).residuals()
    points, line = get_mark(chart, "raw-points"), get_mark(chart, "raw")
    assert np.c_[points.x, points.y] == pytest.approx(base_residuals.dropna().to_numpy())
    assert np.diff(line.y) / np.diff(line.x) == pytest.approx(fit.raw.slope)
    assert chart.panels[0].title == "Given z and firm effects"
    assert (
        build_chart(fit, "stages", top=2).panels[2].title == "3. Remove v and year effects from x"
    )


@pytest.mark.parametrize("controls", ["z", "C(year)", "z + kind", "z | firm"])
def test_removal_plot_segments_equal_residuals(controls):
    fit = po.fit(f"y ~ x + {controls}", make_panel_data().dropna(), weights="w")
    chart = build_chart(fit, "removal")
    for panel_index, column_name in enumerate("xy"):
        fitted_values, observed_values, _ = (
            get_mark(chart, "residuals", panel_index).y.reshape(-1, 3).T
        )
        assert observed_values == pytest.approx(make_panel_data().dropna()[column_name])
        assert observed_values - fitted_values == pytest.approx(fit.residuals()[column_name])


def test_within_draws_one_fitted_line_per_group():
    frame = make_panel_data().dropna()
    chart = build_chart(
        po.fit("y ~ x + z", frame, weights="w"), "compare", color="kind", within=True
    )
    lines = [line for line in chart.panels[0].get_marks(Line) if line.gid == "within"]
    for line, (_, rows) in zip(lines, frame.groupby("kind"), strict=True):
        assert line.x == pytest.approx([rows.x.min(), rows.x.max()])
        assert line.y == pytest.approx(
            np.polyval(np.polyfit(rows.x, rows.y, 1, w=rows.w**0.5), line.x)
        )


@pytest.mark.parametrize(("multiplier", "count_column"), [(1, "k"), (1, None), (40, None)])
def test_coincident_rows_show_count_and_color_proportions(multiplier, count_column):
    cells = pd.DataFrame({"x": [0, 0, 1, 1] * 2, "y": [0, 1] * 4, "g": list("aaaabbbb")})
    cells["k"] = multiplier * np.array([5, 40, 10, 20, 30, 15, 25, 60])
    rows = cells if count_column else cells.loc[cells.index.repeat(cells.k)]
    chart = build_chart(po.fit("y ~ x + g", rows, counts=count_column), "compare", color="g")
    discs, count_labels = get_mark(chart, "raw-points"), chart.panels[0].get_marks(charts.TextMark)
    assert sorted(label.text for label in count_labels) == sorted(
        f"{count:,}" for count in cells.groupby(["x", "y"]).k.sum()
    )
    is_top_right = (np.rint(discs.x) == 1) & (np.rint(discs.y) == 1)
    assert list(discs.weights[is_top_right]) == [80 * multiplier, 20 * multiplier]
    assert list(discs.color_scale.codes[is_top_right]) == [1, 0]


@pytest.mark.parametrize("position_count", [500, 501])
def test_points_are_aggregated_across_blocks_up_to_limit(monkeypatch, position_count):
    monkeypatch.setattr(preparation, "compute_rows_per_chunk", lambda *_: 960)
    x = np.repeat(np.arange(position_count), 20)  # Each block has only a few distinct positions.
    scatter_mark = get_mark(
        build_chart(po.fit("y ~ x", {"x": x, "y": x % 7}), "marginal"), "raw-points"
    )
    if position_count > 500:
        assert scatter_mark.counts.sum() == len(x)
    else:
        assert sorted(np.rint(scatter_mark.x)) == list(range(500)) and set(
            scatter_mark.weights
        ) == {20}


def test_grid_panels_label_rows_by_influence_on_their_slope():
    grid_chart = build_chart(po.fit("y ~ x + z", make_panel_data()), "grid", label="name")
    for grid_panel, formula in zip(grid_chart.panels, ("y ~ x + z", "y ~ z + x"), strict=True):
        (expected_panel,) = build_chart(
            po.fit(formula, make_panel_data()), "residual", label="name"
        ).panels
        assert (
            grid_panel.get_marks(PointLabels)[0].texts
            == expected_panel.get_marks(PointLabels)[0].texts
        )
        assert grid_panel.get_marks(PointLabels)[0].x == pytest.approx(
            expected_panel.get_marks(PointLabels)[0].x
        )


def make_instrumented_data(row_count=240, strength=1.0):
    frame = make_panel_data(row_count).dropna()
    return frame.assign(x=frame.x + strength * frame.v)


@pytest.mark.parametrize("row_count", [240, 1_000])
def test_instrument_plot_slope_is_reduced_form_over_first_stage(row_count):
    fit = po.fit(
        "y ~ z | firm | x ~ v", make_instrumented_data(row_count), weights="w", cluster="town"
    )
    chart, slopes = build_chart(fit, None), []
    for index, gid in enumerate(["first-stage", "reduced-form", "adjusted"]):
        line = get_mark(chart, gid, index)
        slopes.append((np.diff(line.y) / np.diff(line.x))[0])
    assert slopes == pytest.approx([fit.first_stage.slope, fit.reduced_form.slope, fit.slope])
    assert slopes[1] / slopes[0] == pytest.approx(fit.slope)
    compare_chart = build_chart(fit, "compare", top=2)
    for index, (gid, slope) in enumerate([("raw", fit.raw.slope), ("adjusted", fit.slope)]):
        points = get_mark(compare_chart, f"{gid}-points", index)
        assert np.polyfit(points.x, points.y, 1, w=points.weights**0.5)[0] == pytest.approx(slope)


def test_unbounded_confidence_set_has_no_band():
    chart = build_chart(po.fit("y ~ z | x ~ v", make_instrumented_data(strength=0)), None)
    assert not chart.panels[2].get_marks(charts.Band)
    assert "∞" in chart.panels[2].get_marks(Annotation)[0].lines[0]


@pytest.mark.parametrize("kind", ["stages", "grid", "removal", "means", "3d"])
def test_ols_only_kinds_raise_for_instrumented_fit(kind):
    with raises_error("unsupported_with_instruments", "fit.reduced_form"):
        build_chart(po.fit("y ~ z | x ~ v", make_instrumented_data()), kind)


def test_binary_outcome_is_plotted_as_binned_shares():
    frame = make_panel_data(502).dropna().assign(left=lambda rows: 1 * (rows.y > rows.y.median()))
    fit = po.fit("left ~ x + z", frame)
    expected_shares = frame.left.groupby(pd.qcut(frame.x, 10), observed=True).mean()
    assert get_mark(fit.build_chart(), "raw-bins").y == pytest.approx(expected_shares.to_numpy())
    (ax,) = fit.plot().axes
    assert read_slope_and_bounds(ax, "raw")[0] == pytest.approx(fit.raw.slope)
    assert read_slope_and_bounds(ax, "adjusted")[0] == pytest.approx(fit.slope)
    assert ax.get_ylabel() == "Share with left = 1 (%)"
    assert [float(label.get_text()) for label in ax.get_yticklabels()] == pytest.approx(
        100 * ax.get_yticks()
    )
    for scatter_chart in (fit.build_chart("overlay"), fit.build_chart(color="kind")):
        assert (
            len(get_mark(scatter_chart, "raw-points").x) == 500
            and not scatter_chart.panels[0].y_ticks
        )
    unadjusted_chart = po.fit("left ~ x", frame).build_chart()
    assert get_mark(unadjusted_chart, "raw").y == pytest.approx(
        get_mark(unadjusted_chart, "adjusted").y, rel=1e-6
    )
    assert list(fit.plot("compare").axes[0].get_yticks()) == [0, 0.5, 1]
    with raises_error("binary_outcome_required"):
        po.fit("y ~ x", frame).plot("shares")
