"""`Fit`, the public result of `partialout.fit`. Its methods only delegate."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, Concatenate
lazy from os import PathLike
lazy from pathlib import Path

lazy from matplotlib.figure import Figure

from partialout.diagnostics.instrument_requirements import reject_instruments, require_instruments
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.rendering.documents import Printable
lazy from partialout import plotting
lazy from partialout.diagnostics.balance.result import BalanceResult, run_balance
lazy from partialout.diagnostics.decomposition.groups import GroupsArgument
lazy from partialout.diagnostics.decomposition.result import DecompositionResult, run_decomposition
lazy from partialout.diagnostics.fit_serialization import serialize_fit
lazy from partialout.diagnostics.functional_form.result import (
    FunctionalFormResult,
    run_functional_form,
)
lazy from partialout.diagnostics.headline import format_lead_sentence
lazy from partialout.diagnostics.heterogeneity.result import HeterogeneityResult, run_heterogeneity
lazy from partialout.diagnostics.influence.result import InfluenceResult, run_influence
lazy from partialout.diagnostics.levels.result import LevelsResult, build_means_chart, run_levels
lazy from partialout.diagnostics.linearity.result import LinearityResult, run_linearity
lazy from partialout.diagnostics.overview import build_overview
lazy from partialout.diagnostics.registry import validate_support
lazy from partialout.diagnostics.sensitivity.result import SensitivityResult, run_sensitivity
lazy from partialout.diagnostics.simple_slopes.result import SimpleSlopesResult, run_simple_slopes
lazy from partialout.diagnostics.specifications.result import (
    SpecificationsResult,
    run_specifications,
)
lazy from partialout.diagnostics.summary.result import SummaryResult, run_summary
lazy from partialout.diagnostics.uncertainty.result import UncertaintyResult, run_uncertainty
lazy from partialout.estimation import effect_sizes, iv_stages
lazy from partialout.estimation.average_fit import (
    find_average_fit,
    fit_average_slope,
    select_lead_fit,
)
lazy from partialout.interpretation.notes import format_notes
lazy from partialout.rendering import charts
lazy from partialout.rendering.charts import Chart, Scene, to_plotly
lazy from partialout.rendering.documents import Document
lazy from partialout.report import write_report
lazy from partialout.teaching.worked_example import WorkedExampleResult, build_worked_example


def _verify_data_unchanged[**Arguments, Result](
    method: Callable[Concatenate[Fit, Arguments], Result],
) -> Callable[Concatenate[Fit, Arguments], Result]:
    """Decorate a `method` that reads the data again, to verify the data and show progress.

    The wrapper raises if the data changed since the fit, or if `method` is a registered diagnostic
    that does not support the fit.
    """

    @wraps(method)
    def call_verified(self: Fit, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        validate_support(method.__name__, self._fitted_model)
        with self._fitted_model.sample.verify_and_open_job():
            return method(self, *args, **kwargs)

    return call_verified


class Fit(Printable):
    """The result of `fit`: an adjusted slope, with its plots and diagnostics."""

    def __init__(self, fitted_model: FittedModel) -> None:
        self._fitted_model = fitted_model

    @property
    def slope(self) -> float:
        """The adjusted slope: x's coefficient in the full regression, or the slope `at` selects."""
        return self._fitted_model.adjusted_slope.slope

    @property
    def se(self) -> float:
        """The standard error of `slope`. It is NaN if undefined, and `notes` gives the reason."""
        return self._fitted_model.adjusted_slope.se

    @property
    def t(self) -> float:
        """The t statistic: `slope` divided by `se`."""
        return self._fitted_model.adjusted_slope.t

    @property
    def p(self) -> float:
        """The two-sided p value for a slope of zero, or NaN if it is undefined.

        With instruments that are not strong and no explicit `vcov`, it comes from the
        Anderson-Rubin test or, with several instruments, the conditional likelihood ratio test.
        """
        return self._fitted_model.adjusted_slope.p

    @property
    def ci(self) -> tuple[float, float]:
        """The lower and upper bounds of the confidence interval, at the fit's `level`."""
        return self._fitted_model.adjusted_slope.ci

    @property
    def df(self) -> float:
        """The degrees of freedom of the t distribution for `t`, which depend on `vcov`.

        For example, they are the observation count minus the parameter count with classical errors,
        and the cluster count minus 1 with CR1.
        """
        return self._fitted_model.adjusted_slope.df

    @property
    def vcov(self) -> str:
        """The name of the covariance estimator that was used, such as "HC1"."""
        return self._fitted_model.covariance_estimator.name

    @property
    def raw(self) -> Slope:
        """The unadjusted slope of y on x, with attributes such as `slope`, `se` and `ci`.

        It uses the same rows and weights, and controls only for `base`. Unless `vcov` was given,
        its covariance estimator is selected separately.
        """
        return self._fitted_model.raw_slope

    @property
    def average_slope(self) -> Slope:
        """The average marginal effect, with the attributes `slope`, `se`, `ci` and `p`.

        It is the slope with `at="average"`, and equals the adjusted slope unless x is also in other
        terms, such as `x:z` or `I(x**2)`.
        """
        return fit_average_slope(self._fitted_model).adjusted_slope

    @property
    def _lead_model(self) -> FittedModel:
        """The model to plot and report: the average fit if the coefficient is outside the data."""
        return select_lead_fit(self._fitted_model)

    @property
    def n(self) -> int:
        """The number of observations used: the rows, or the sum of their `counts`."""
        return self._fitted_model.sample.observation_count

    @property
    def dropped(self) -> dict[str, int]:
        """The counts of dropped rows, by reason.

        The reasons are "summary", "missing", "infinite", "zero_weight" and "singleton".
        """
        return self._fitted_model.sample.dropped_by_reason

    @property
    def notes(self) -> list[str]:
        """The messages on dropped rows and terms, and on how to interpret the result."""
        return format_notes(self._fitted_model.notes)

    @property
    def sentence(self) -> str:
        """The result in plain language: the adjusted slope, its interval and the raw slope."""
        return format_lead_sentence(self._fitted_model)

    @property
    def partial_r2(self) -> float:
        """The partial R²: the squared correlation of the residuals of x and y."""
        return self._fitted_model.partial_r2

    @property
    def partial_correlation(self) -> float:
        """The partial correlation, of the residuals of x and y. It is NaN with instruments."""
        return effect_sizes.compute_partial_correlation(self._fitted_model)

    @cached_property
    def partial_correlation_ci(self) -> tuple[float, float]:
        """The confidence interval of `partial_correlation`.

        It is Fisher's under classical errors, and otherwise as robust as the fit's `vcov`.
        """
        with self._fitted_model.sample.verify_and_open_job():
            return effect_sizes.compute_partial_correlation_interval(self._fitted_model)

    @property
    def semipartial_correlation(self) -> float:
        """The correlation of x's residual with y itself. It is NaN with instruments."""
        return effect_sizes.compute_semipartial_correlation(self._fitted_model)

    @property
    def standardized_slope(self) -> float:
        """The slope in standard deviations of y for one standard deviation of x."""
        return effect_sizes.compute_standardized_slope(self._fitted_model)

    @property
    def variation_left(self) -> float:
        """The share of x's variance that the controls and absorbed effects do not explain.

        With `base`, it is relative to the variance that remains after controlling for `base`.
        """
        return self._fitted_model.x_residual_share

    @_verify_data_unchanged
    def residuals(self) -> Any:
        """Return a frame of the residualized `x` and `y`, aligned with the input rows.

        A row that was dropped from the sample is null.
        """
        return self._fitted_model.sample.map_to_input_rows(
            self._fitted_model.build_residual_function(), ["x", "y"]
        )

    def build_document(self) -> Document:
        """Return the printed overview: the raw and adjusted slopes, and how they differ."""
        return build_overview(self._fitted_model)

    @_verify_data_unchanged
    def summary(self) -> SummaryResult:
        """Return the full regression: every coefficient in `.table`, the residuals, R² and F."""
        return run_summary(self._fitted_model)

    @_verify_data_unchanged
    def steps(
        self,
        *,
        rows: int = 10,
        label: str | None = None,
        questions: bool = False,
        story: str | None = None,
    ) -> WorkedExampleResult:
        """Return the calculation as a step-by-step worked example.

        The result's `worksheet()` and `answer_key()` return two further documents for teaching.

        Args:
            rows: The number of rows in the tables. Sums cover all rows; 0 shows no row's values.
            label: The column that labels the rows, in place of the index or the row number.
            questions: Whether to end with exercises on these numbers, and an answer key.
            story: An opening description of the data. The "students" example has a default.
        """
        return build_worked_example(
            self._fitted_model, rows=rows, label=label, questions=questions, story=story
        )

    @_verify_data_unchanged
    def plot(
        self,
        kind: str | None = None,
        *,
        add_mean: bool | None = None,
        color: Hashable | None = None,
        within: bool = False,
        label: Hashable | None = None,
        top: int | None = None,
        bins: int | None = None,
        points: bool = True,
        trim: bool = True,
        equal_scales: bool | None = None,
        terms: str | Sequence[str] | None = None,
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
        caption: bool | str = True,
        ax: Any = None,
    ) -> Figure:
        """Draw the added-variable plot or another plot of the fit, and return the figure.

        The slopes of the lines with the gids `raw` and `adjusted` are the reported slopes.

        Args:
            kind: `"overlay"`, `"residual"`, `"compare"`, `"marginal"`, `"stages"`, `"grid"`,
                `"removal"`, `"means"`, `"shares"` or `"instrument"`. The default is means for a
                categorical x, shares for a binary y, instrument with instruments, else overlay.
            add_mean: Whether to add the means to the residuals. Default: in overlay and stages.
            color: The column by which to color the points.
            within: Whether to draw the line within each group of a categorical `color` too.
            label: The column whose values label the most influential rows.
            top: The number of rows to label, by default 5 with `label`. Without `label`, rows are
                labeled by their index or row number.
            bins: The number of quantile bins in which to show weighted means.
            points: Whether to draw the rows. False keeps only the lines and bins.
            trim: Whether the axes of a density plot (above 5,000 rows) exclude extreme values.
            equal_scales: Whether a unit has the same length in all panels. Default: in stages.
            terms: The terms that get a panel, for the kinds marginal and grid.
            title: The title of the figure.
            x_label: The label of x's axis.
            y_label: The label of y's axis.
            caption: Whether to show the caption below the plot, or a string that replaces it.
            ax: The matplotlib Axes to divide among the panels, or a list with one per panel.
        """
        return plotting.draw_fit_plot(
            self._lead_model, kind, self._build_means_chart, ax, add_mean=add_mean, color=color,
            within=within, label=label, top=top, bins=bins, points=points, trim=trim,
            equal_scales=equal_scales, terms=terms, title=title, x_label=x_label, y_label=y_label,
            caption=caption,
        )  # fmt: skip

    @_verify_data_unchanged
    def build_chart(self, /, kind: str | None = None, **options: Any) -> Chart | Scene:
        """Return the description of the plot `kind`, without rendering it.

        `options` are those of `plot`, or of `plot3d` for the kind `"3d"`.
        """
        return plotting.build_fit_plot(self._lead_model, kind, self._build_means_chart, **options)

    def _build_means_chart(self) -> Chart:
        """Return the plot of the kind "means", which is that of the levels diagnostic."""
        return build_means_chart(self._lead_model)

    def save_plot(self, path: str | PathLike[str], kind: str | None = None, **options: Any) -> None:
        """Write a plot of the fit to a file.

        Args:
            path: The file to write: .png, .svg, .pdf, or .html with tooltips.
            kind: A kind of `plot`, or `"3d"`.
            options: The keywords of `plot`, or of `plot3d` for the kind `"3d"`.
        """
        charts.validate_chart_path(path)
        charts.save_chart(self.build_chart(kind, **options), path)

    @_verify_data_unchanged
    def plot3d(
        self,
        control: str | None = None,
        *,
        add_mean: bool = True,
        color: Hashable | None = None,
        label: Hashable | None = None,
        trim: bool = True,
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
        z_label: str | None = None,
        caption: bool = True,
    ) -> Any:
        """Return a plotly figure of y, x and one control, with the fitted plane.

        Args:
            control: The term on the third axis, by default the first numeric one. The other
                controls are partialled out first.
            add_mean: Whether to add the means to the residuals.
            color: The column by which to color the points.
            label: The column that labels each point's tooltip.
            trim: Whether the axes of a large sample exclude extreme values.
            title: The title of the figure.
            x_label: The label of x's axis.
            y_label: The label of y's axis.
            z_label: The label of the control's axis.
            caption: Whether to show the caption below the plot.
        """
        reject_instruments("plot3d", self._fitted_model)
        scene = plotting.build_fit_plot(
            self._lead_model, "3d", self._build_means_chart, control=control, add_mean=add_mean,
            color=color, label=label, trim=trim, title=title, x_label=x_label, y_label=y_label,
            z_label=z_label, caption=caption,
        )  # fmt: skip
        assert isinstance(scene, Scene)
        return to_plotly(scene)

    @_verify_data_unchanged
    def sensitivity(
        self,
        benchmark: str | Iterable[str] | None = None,
        multiples: float | Iterable[float] = (1, 2, 3),
    ) -> SensitivityResult:
        """Compute how strong an omitted variable must be to change the conclusion.

        Args:
            benchmark: The control or absorbed effect to compare the omitted variable with, or
                several to use jointly. By default, the control that needs the smallest multiple to
                reduce the slope to zero.
            multiples: The hypothetical strengths, as multiples of the benchmark's.
        """
        return run_sensitivity(self._fitted_model, benchmark, multiples)

    @_verify_data_unchanged
    def shape(self, bins: int | Iterable[float] | None = None) -> LinearityResult:
        """Test linearity in x with a binscatter: y on bins of x, jointly with the controls.

        Args:
            bins: The number of bins, or the cut points of x. By default, selected from the data.
        """
        return run_linearity(self._fitted_model, bins)

    @_verify_data_unchanged
    def decompose(self, groups: GroupsArgument | None = None) -> DecompositionResult:
        """Split the raw minus the adjusted slope among the terms (Gelbach's decomposition).

        The contributions do not depend on the order of the terms.

        Args:
            groups: The terms to report together, such as `{"background": ["age", "sex"]}`.
        """
        return run_decomposition(self._fitted_model, groups)

    @_verify_data_unchanged
    def influence(
        self, by: Hashable | None = None, label: Hashable | Sequence[Hashable] | None = None
    ) -> InfluenceResult:
        """Compute each row's share of x's residual variation, and the slope without that row.

        Args:
            by: The column whose levels are omitted one at a time, in place of single rows.
            label: The columns that label the rows, in place of the index or the row number.
        """
        return run_influence(self._fitted_model, by, label)

    @_verify_data_unchanged
    def levels(self, *, all_pairs: bool = False) -> LevelsResult:
        """Compute the raw and adjusted mean of y for each level of a categorical x (ANCOVA).

        The result also has each level's gap from the reference level, its ratio to it, and the gaps
        between all pairs. If x is interacted, they are averaged over the rows unless `at` is set.

        Args:
            all_pairs: Whether to print and export the pairs even if x has more than six levels.
        """
        return run_levels(find_average_fit(self._fitted_model) or self._fitted_model, all_pairs)

    @_verify_data_unchanged
    def by(self, column: Hashable | Sequence[Hashable]) -> HeterogeneityResult[Fit]:
        """Estimate the slope within each level of `column`, and test whether the slopes differ.

        `column` may be several columns, whose combinations are then the levels.
        """
        return run_heterogeneity(self._fitted_model, column, Fit)

    @_verify_data_unchanged
    def compute_simple_slopes(
        self, column: Hashable, values: Iterable[object] | None = None
    ) -> SimpleSlopesResult:
        """Compute the slope at each value of a moderator, and test whether it varies with it.

        Args:
            column: A column that x is interacted with, or x's own column if the model is a curve.
                The slope is averaged over any other moderators, as the fit's `at` specifies.
            values: The values of `column`. By default, its levels or five of its quantiles.
        """
        return run_simple_slopes(self._fitted_model, column, values)

    @_verify_data_unchanged
    def balance(self) -> BalanceResult:
        """Compute the implicit regression weights, which show which rows the slope compares."""
        return run_balance(self._fitted_model)

    @_verify_data_unchanged
    def uncertainty(self, draws: int = 9999, seed: int = 0) -> UncertaintyResult:
        """Compute the confidence interval under each applicable assumption about the errors.

        Args:
            draws: The number of draws of the wild cluster bootstrap and the randomization test.
            seed: The random seed of those draws.
        """
        return run_uncertainty(self._fitted_model, draws, seed)

    @_verify_data_unchanged
    def specifications(
        self,
        which: str | Mapping[str, Iterable[str]] = "nested",
        *,
        stars: bool = False,
        labels: Mapping[str, str] | None = None,
        digits: int | None = None,
        most: int = 4096,
        seed: int = 0,
    ) -> SpecificationsResult:
        """Estimate the slope under several sets of controls.

        All specifications use the fit's rows. Unless `vcov` was given, each has its own estimator.

        Args:
            which: `"nested"` adds one term at a time to the base, `"all"` fits every subset, and
                `{name: [terms]}` fits the given sets.
            stars: Whether the table marks significance with stars.
            labels: The display name of each term to rename in the table.
            digits: The number of decimal places in the table.
            most: The maximum number of subsets. If there are more, they are sampled at random.
            seed: The random seed of that sample.
        """
        return run_specifications(
            self._fitted_model,
            which,
            stars=stars,
            labels=labels,
            digits=digits,
            most=most,
            seed=seed,
        )

    @_verify_data_unchanged
    def flexible(
        self, learner: Any = None, folds: int | str = 5, seed: int = 0
    ) -> FunctionalFormResult:
        """Check the controls' functional form, by refitting with nonlinear terms and products.

        Args:
            learner: An object with scikit-learn's `fit` and `predict`, or a pair (for y, for x).
                If given, y and x are residualized by cross-fitting instead.
            folds: With `learner`, the number of folds, or the column with each row's fold.
            seed: The random seed of the folds, and of `learner` if its `random_state` is unset.
        """
        return run_functional_form(self._fitted_model, learner, folds, seed)

    @cached_property
    def first_stage(self) -> Fit:
        """The OLS fit of x on the first non-redundant instrument.

        It controls for the model's covariates and the later instruments. Accessing it raises
        `PartialOutError` if the model has no instruments.
        """
        return self._fit_iv_stage("first_stage", iv_stages.fit_first_stage)

    @cached_property
    def reduced_form(self) -> Fit:
        """The OLS fit of y on the first non-redundant instrument.

        It controls for the model's covariates and the later instruments. Accessing it raises
        `PartialOutError` if the model has no instruments.
        """
        return self._fit_iv_stage("reduced_form", iv_stages.fit_reduced_form)

    @cached_property
    def least_squares(self) -> Fit:
        """The OLS fit of the same model on the same rows, ignoring the instruments.

        Accessing it raises `PartialOutError` if the model has no instruments.
        """
        return self._fit_iv_stage("least_squares", iv_stages.fit_without_instruments)

    @property
    def first_stage_f(self) -> float:
        """The first-stage F statistic, under the fit's covariance estimator.

        With several instruments, it is Montiel Olea and Pflueger's effective F. Accessing it raises
        `PartialOutError` if the model has no instruments.
        """
        return require_instruments("first_stage_f", self._fitted_model).first_stage_f

    @property
    def anderson_rubin(self) -> list[tuple[float, float]]:
        """The Anderson-Rubin confidence set for the slope, as a list of (low, high) intervals.

        The intervals may be unbounded, and the list may be empty. Accessing it raises
        `PartialOutError` if the model has no instruments.
        """
        return list(require_instruments("anderson_rubin", self._fitted_model).anderson_rubin_set)

    @property
    def conditional_likelihood_ratio(self) -> list[tuple[float, float]]:
        """The conditional likelihood ratio confidence set, as a list of (low, high) intervals.

        With one instrument it equals `anderson_rubin`. Accessing it raises `PartialOutError` if the
        model has no instruments.
        """
        strength = require_instruments("conditional_likelihood_ratio", self._fitted_model)
        return list(strength.likelihood_ratio_set)

    @property
    def overidentification_p(self) -> float:
        """The p value of the test that the instruments agree on the slope; NaN with only one.

        It is Sargan's test under classical errors, and Hansen's otherwise. Accessing it raises
        `PartialOutError` if the model has no instruments.
        """
        return require_instruments("overidentification_p", self._fitted_model).overidentification_p

    @_verify_data_unchanged
    def _fit_iv_stage(self, name: str, fit_stage: Callable[[FittedModel], FittedModel]) -> Fit:
        """Call `fit_stage` on the fitted model, and return its result as a `Fit`.

        Raises:
            PartialOutError: If the model has no instruments. The message cites the property `name`.
        """
        require_instruments(name, self._fitted_model)
        return Fit(fit_stage(self._fitted_model))

    @_verify_data_unchanged
    def report(
        self,
        path: str | PathLike[str],
        *,
        label: str | None = None,
        aggregates_only: bool = False,
        benchmark: str | Iterable[str] | None = None,
        by: str | None = None,
        title: str | None = None,
        command: str | None = None,
    ) -> Path:
        """Write the fit and its diagnostics to one offline HTML page, and return its path.

        Args:
            path: The file to write, ending in `.html`.
            label: The column that labels the rows.
            aggregates_only: Whether to omit all row-level values, for confidential data. If a
                person has several rows, the fit must name the person column in `cluster` or
                `panel`. Otherwise each row counts as a different person, and the page can show one
                person's mean: with that column as x, it lists each person's gap.
            benchmark: The benchmark of the sensitivity analysis, as in `sensitivity`.
            by: The column whose groups are compared (if at most 24), and omitted one at a time
                (if at least 5).
            title: The title of the page.
            command: The command that the page shows to reproduce it, in place of the Python code.
        """
        return write_report(
            self._lead_model, path, label=label, aggregates_only=aggregates_only,
            benchmark=benchmark, by=by, title=title, command=command,
        )  # fmt: skip

    def to_dict(self) -> dict[str, Any]:
        """Return the estimates and notes as a dict that can be serialized as strict JSON.

        The keys are the names of the attributes, with `y`, `x` and the confidence `level`. NaN is
        converted to None, and infinity to "Infinity" or "-Infinity".
        """
        return serialize_fit(self._fitted_model, self.notes)
