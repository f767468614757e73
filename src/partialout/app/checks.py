"""The report's checks of the displayed fit, which the page requests one at a time."""

import partialout as po
from partialout.app.errors import JsonResponse
from partialout.toolkit import checks
from partialout.toolkit.pages import render_chart_svg, render_result_html


class CheckRun:
    """The checks of `fit` that have run so far. It is used by one thread at a time."""

    def __init__(self, fit: po.Fit) -> None:
        self.fit = fit
        self._title_by_name = checks.list_checks(fit)
        self._check_by_name: dict[str, checks.Check | None] = {}

    @property
    def _completed_checks(self) -> list[checks.Check]:
        return [check for check in self._check_by_name.values() if check is not None]

    @property
    def _pending_names(self) -> list[str]:
        return [name for name in self._title_by_name if name not in self._check_by_name]

    def run_next_check(self) -> None:
        """Run the first pending check, if there is one."""
        for name in self._pending_names[:1]:
            self._check_by_name[name] = checks.run_check(
                self.fit, name, earlier_checks=self._completed_checks
            )

    def run_all_checks(self) -> None:
        """Run every pending check."""
        while self._pending_names:
            self.run_next_check()

    def serialize(self) -> JsonResponse:
        """Return the state of each check, and their overall status and tally once all have run."""
        status, tally = checks.tally_checks(self._completed_checks)
        pending_items = [
            {"name": name, "title": self._title_by_name[name], "status": "pending"}
            for name in self._pending_names
        ]
        return {
            "items": [*map(self._serialize_check, self._completed_checks), *pending_items],
            "status": "pending" if pending_items else status,
            "tally": None if pending_items else f"{checks.STATUS_LABELS[status][0]} {tally}",
        }

    def _serialize_check(self, check: checks.Check) -> JsonResponse:
        """Return the verdict of `check`, with a fix that excludes a row or group that it names."""
        verdict, exclusion = check.verdict, None
        if verdict.status != "pass" and (unit := checks.identify_named_unit(self.fit, check)):
            column, value = unit
            name = f"row {value:,}" if column is None else f"{column} {value}"
            fix = {"label": f"Excluded {name}", "column": column, "excluded": value}
            exclusion = {"text": f"Exclude {name}", "fix": fix}
        return {
            "name": check.name, "title": check.title, "status": verdict.status,
            "statusLabel": checks.STATUS_LABELS[verdict.status], "reason": verdict.reason,
            "exclusion": exclusion,
        }  # fmt: skip

    def render_detail(self, name: str, width: float | None) -> JsonResponse:
        """Return the evidence and the plot of the check `name`, which is `width` CSS pixels wide.

        The name "coefficients" gives the full coefficient table instead.
        """
        if name == "coefficients":
            return {"html": render_result_html(self.fit.summary())}
        while name in self._pending_names:
            self.run_next_check()
        if (check := self._check_by_name.get(name)) is None:
            return {}
        chart = check.build_chart()
        return {
            "html": checks.render_check_html(check),
            "plot": chart and render_chart_svg(chart, width),
            "caption": chart and chart.caption,
        }
