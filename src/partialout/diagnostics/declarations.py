"""Dataclasses that declare a diagnostic, its command options and its report section.

`registry` holds their instances. Importing this module loads no third-party library.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy from partialout.diagnostics.report_context import ReportContext

# A dataclass evaluates its annotations, which would resolve the lazy import. An alias defers that.
type _ContextFunction[Value] = Callable[[ReportContext], Value]


@dataclass(frozen=True)
class CommandOption:
    """An option of a subcommand of `partialout ask`.

    Attributes:
        usage: The flag, the keyword if it differs from the flag, and the metavariable, as in
            "--multiple multiples NUMBER". N is an integer and NUMBER a float. An option without a
            metavariable is a boolean flag.
        help: The description in `--help`.
        is_repeatable: Whether the option may be given several times, which yields a tuple.
        is_required: Whether the subcommand fails without the option.
        default: The value of an omitted option. With None, the method's own default applies.
    """

    usage: str
    help: str
    is_repeatable: bool = False
    is_required: bool = False
    default: str | None = None


@dataclass(frozen=True)
class ReportSection:
    """The conditions under which the report shows a diagnostic, and the texts of its section.

    Attributes:
        title: The heading, or a function that returns the heading.
        run: Calls the diagnostic's entry function, which returns a `CheckResult`.
        method_text: A description of the method, without any number. An aggregates-only report
            shows this text and the verdict's summary instead of the result of a check.
        position: The sort key among the checks, or among the details. The default is last.
        is_applicable: Whether the diagnostic is run for this fit.
        is_check: Whether the section shows its status. If not, it is a detail.
        is_tallied: Whether the status of a check counts in the report's tally.
        is_informative: Whether a result is shown.
        overturns_fit: Whether the result of a check invalidates the fit's conclusion.
        overturned_cause: If nonempty, the cause of the verdict that replaces this check when
            another check invalidates the fit's conclusion.
    """

    title: str | _ContextFunction[str]
    run: _ContextFunction[Any]
    method_text: str = ""
    position: int = sys.maxsize
    is_applicable: _ContextFunction[bool] = lambda context: True
    is_check: bool = True
    is_tallied: bool = True
    is_informative: Callable[[Any], bool] = lambda result: True
    overturns_fit: Callable[[Any], bool] = lambda result: False
    overturned_cause: str = ""

    def get_title(self, context: ReportContext) -> str:
        """Return the section's heading in the report that `context` describes."""
        return self.title if isinstance(self.title, str) else self.title(context)


@dataclass(frozen=True, kw_only=True)
class Diagnostic:
    """The declaration of one diagnostic.

    Attributes:
        name: The name of the method of `Fit`, of the subcommand and of the report's section.
        supports_instruments: False if the algebra holds only for least squares.
        command_help: The description of the subcommand.
        command_options: The subcommand's options, besides those of the model and the output.
        parse_options: Converts the values of the options that were given, passed by keyword, to
            the keyword arguments of the method.
        report_section: None if the report has no generic section for the diagnostic.
    """

    name: str
    supports_instruments: bool
    command_help: str
    command_options: Sequence[CommandOption] = ()
    parse_options: Callable[..., Mapping[str, Any]] = dict
    report_section: ReportSection | None
