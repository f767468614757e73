"""The one declaration of each diagnostic, which `Fit`, the report and `partialout ask` read.

`partialout --help` imports this module, so it must load no third-party library. A lazily imported
name resolves when it is first read, and therefore occurs only inside a function.
"""

from dataclasses import replace

from partialout.diagnostics import option_parsers
from partialout.diagnostics.declarations import CommandOption, Diagnostic, ReportSection
lazy from partialout.diagnostics.balance.result import run_balance
lazy from partialout.diagnostics.decomposition.formatting import DECOMPOSITION_TITLE
lazy from partialout.diagnostics.decomposition.result import run_decomposition
lazy from partialout.diagnostics.functional_form.result import (
    FunctionalFormResult,
    run_functional_form,
)
lazy from partialout.diagnostics.heterogeneity.result import run_heterogeneity
lazy from partialout.diagnostics.influence.result import run_influence_check
lazy from partialout.diagnostics.instrument_requirements import reject_instruments
lazy from partialout.diagnostics.instruments.result import InstrumentsResult
lazy from partialout.diagnostics.levels.result import run_levels
lazy from partialout.diagnostics.linearity.result import run_linearity
lazy from partialout.diagnostics.report_context import ReportContext
lazy from partialout.diagnostics.sensitivity.result import run_sensitivity
lazy from partialout.diagnostics.simple_slopes.compute import list_moderator_columns
lazy from partialout.diagnostics.simple_slopes.result import run_simple_slopes
lazy from partialout.diagnostics.specifications.result import run_specifications
lazy from partialout.diagnostics.uncertainty.result import run_uncertainty
lazy from partialout.estimation.average_fit import find_average_fit
lazy from partialout.estimation.event_timing import get_event_timing
lazy from partialout.estimation.fitted_model import FittedModel

BENCHMARK_OPTION = CommandOption(
    "--benchmark TERM", "Compare omitted variables with it.", is_repeatable=True
)
LEAVE_OUT_OPTION = CommandOption("--by COLUMN", "Leave out its groups, not single rows.")
_SEED_OPTION = CommandOption("--seed N", "The same seed gives the same answer.")


def _is_fit_overturned(result: FunctionalFormResult) -> bool:
    """Return whether the refit in `result` invalidates the conclusion of the original fit."""
    return result.overturns


DIAGNOSTICS = (
    Diagnostic(
        name="summary",
        supports_instruments=True,
        command_help="What are the full regression's other coefficients?",
        report_section=None,  # Every report ends with its own form of the regression table.
    ),
    Diagnostic(
        name="levels",
        supports_instruments=False,
        command_help="How do the groups of x compare, raw and adjusted?",
        command_options=[CommandOption("--all-pairs", "List every pair, even above six levels.")],
        report_section=ReportSection(
            title="How do the groups compare?",
            run=lambda context: run_levels(find_average_fit(context.fit) or context.fit),
            position=10,
            is_applicable=lambda context: context.has_categorical_x,
            is_check=False,
        ),
    ),
    Diagnostic(
        name="by",
        supports_instruments=True,
        command_help="Is the slope the same in every group?",
        command_options=[
            CommandOption("--by column COLUMN", "The groups to compare.", is_required=True)
        ],
        report_section=ReportSection(
            title="Is it the same in each group?",
            run=lambda context: run_heterogeneity(
                context.fit, context.by, lambda group_fit: group_fit
            ),
            method_text="This tests whether the groups have the same slope.",
            position=90,
            is_applicable=lambda context: context.can_compare_groups,
        ),
    ),
    Diagnostic(
        name="compute_simple_slopes",
        supports_instruments=False,
        command_help="How does the slope vary with a moderator?",
        command_options=[
            CommandOption("--across column COLUMN", "The moderator.", is_required=True),
            CommandOption("--value values VALUE", "One of its values.", is_repeatable=True),
        ],
        report_section=ReportSection(
            title="How does it vary?",
            run=lambda context: run_simple_slopes(
                context.fit, list_moderator_columns(context.fit)[0]
            ),
            position=15,
            is_applicable=lambda context: bool(list_moderator_columns(context.fit)),
            is_check=False,
        ),
    ),
    Diagnostic(
        name="balance",
        supports_instruments=False,
        command_help="Who is compared with whom?",
        report_section=ReportSection(
            title="Is like compared with like?",
            run=lambda context: run_balance(context.fit),
            method_text=(
                "This asks whether the groups overlap enough on the controls to be compared."
            ),
            position=80,
            is_applicable=lambda context: (
                context.has_categorical_x and bool(context.fit.covariates)
            ),
        ),
    ),
    Diagnostic(
        name="decompose",
        supports_instruments=False,
        command_help="Which controls moved the slope?",
        command_options=[
            CommandOption(
                "--group NAME=TERM",
                "Report the term with the others of that name.",
                is_repeatable=True,
            )
        ],
        parse_options=option_parsers.parse_decompose_options,
        report_section=ReportSection(
            title=lambda context: DECOMPOSITION_TITLE,
            run=lambda context: run_decomposition(context.fit),
            position=20,
            is_applicable=lambda context: context.optional_covariate_count > 0,
            is_check=False,
        ),
    ),
    Diagnostic(
        name="specifications",
        supports_instruments=True,
        command_help="What is the slope under other sets of controls?",
        command_options=[
            CommandOption("--all all_subsets", "Every subset, not one term at a time."),
            CommandOption(
                "--set sets NAME=TERM", "Put one term in a named set.", is_repeatable=True
            ),
            CommandOption("--stars", "Mark significance in the table."),
            CommandOption("--rename TERM=TEXT", "What the table calls a term.", is_repeatable=True),
            CommandOption("--digits N", "The table's decimals."),
            CommandOption("--most N", "Sample the subsets past N."),
            _SEED_OPTION,
        ],
        parse_options=option_parsers.parse_specifications_options,
        report_section=ReportSection(
            title="Does it hang on the controls?",
            run=lambda context: run_specifications(
                context.fit, "all" if context.can_fit_all_subsets else "nested"
            ),
            method_text="This refits with fewer of the controls.",
            position=70,
            is_applicable=lambda context: context.optional_covariate_count > 1,
        ),
    ),
    Diagnostic(
        name="flexible",
        supports_instruments=False,
        command_help="Did the controls enter in the right form?",
        command_options=[
            CommandOption(
                "--learner CLASS", "Such as sklearn.ensemble.HistGradientBoostingRegressor."
            ),
            CommandOption(
                "--folds N|COLUMN", "With a learner: the folds, or their column.", default="5"
            ),
            _SEED_OPTION,
        ],
        parse_options=option_parsers.parse_flexible_options,
        report_section=ReportSection(
            title="Do the controls need curves?",
            run=lambda context: run_functional_form(context.fit),
            method_text="This refits with curves, categories and products of the controls.",
            position=60,
            is_informative=lambda result: bool(result.added),
            overturns_fit=_is_fit_overturned,
        ),
    ),
    Diagnostic(
        name="shape",
        supports_instruments=False,
        command_help="Is a straight line adequate?",
        command_options=[
            CommandOption("--bins N", "The number of bins."),
            CommandOption("--cut NUMBER", "Cut x here instead.", is_repeatable=True),
        ],
        parse_options=option_parsers.parse_shape_options,
        report_section=ReportSection(
            title="Is a straight line right?",
            run=lambda context: run_linearity(context.fit),
            method_text="This tests a straight line against a curve.",
            position=50,
            is_applicable=lambda context: not context.has_categorical_x,
        ),
    ),
    Diagnostic(
        name="influence",
        supports_instruments=True,
        command_help="Does the slope rest on a few rows?",
        command_options=[
            LEAVE_OUT_OPTION,
            CommandOption("--label COLUMN", "A column that labels the rows.", is_repeatable=True),
        ],
        report_section=ReportSection(
            title=lambda context: (
                f"Do a few {'groups' if context.leaves_out_groups else 'rows'} decide it?"
            ),
            run=lambda context: run_influence_check(
                context.fit, context.leave_out_column, context.label
            ),
            method_text=(
                "This looks for a row or group without which the slope would be quite different."
            ),
            position=40,
        ),
    ),
    Diagnostic(
        name="sensitivity",
        supports_instruments=False,
        command_help="How strong would an omitted variable have to be?",
        command_options=[
            BENCHMARK_OPTION,
            CommandOption(
                "--multiple multiples NUMBER",
                "Suppose it this many times as strong.",
                is_repeatable=True,
            ),
        ],
        report_section=ReportSection(
            title="Could something left out undo it?",
            run=lambda context: run_sensitivity(context.fit, context.benchmark),
            method_text="This asks how strong an omitted variable would have to be.",
            position=100,
            is_tallied=False,
            overturned_cause="omitted_curve",
        ),
    ),
    Diagnostic(
        name="uncertainty",
        supports_instruments=True,
        command_help="How sure is it, under other assumptions?",
        command_options=[
            CommandOption("--draws N", "The number of bootstrap and randomization draws."),
            _SEED_OPTION,
        ],
        report_section=ReportSection(
            title="Does the interval hold up?",
            run=lambda context: run_uncertainty(context.fit),
            method_text="This compares the conclusion under other assumptions about the errors.",
            position=30,
        ),
    ),
)
"""Every diagnostic, in the order of `partialout ask --help`."""


_INSTRUMENTS_SECTION = ReportSection(
    title="Is the instrument strong enough?",
    run=lambda context: InstrumentsResult(context.fit),
    method_text="This measures how strongly the instruments move x.",
    position=0,
    is_applicable=lambda context: bool(context.fit.instruments),
)


def select_report_sections(context: ReportContext) -> dict[str, ReportSection]:
    """Return the sections that apply to the fit of `context`, keyed by name and in page order."""
    section_by_name = {"instruments": _INSTRUMENTS_SECTION} | {
        entry.name: entry.report_section
        for entry in DIAGNOSTICS
        if entry.report_section and (entry.supports_instruments or not context.fit.instruments)
    }
    if get_event_timing(context.fit) and "levels" in section_by_name:
        section_by_name["levels"] = replace(
            section_by_name["levels"],
            title="Is there a gap before the event?",
            method_text="This tests whether the gaps before the event are all zero.",
            is_check=True,
        )
    return {
        name: section
        for name, section in sorted(section_by_name.items(), key=lambda pair: pair[1].position)
        if section.is_applicable(context)
    }


def validate_support(method_name: str, fit: FittedModel) -> None:
    """Raise PartialOutError if `method_name` is a diagnostic that does not support `fit`."""
    if any(entry.name == method_name and not entry.supports_instruments for entry in DIAGNOSTICS):
        reject_instruments(method_name, fit)
