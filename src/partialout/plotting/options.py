"""The options of a fit's plots, validated before any row is read."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from partialout.exceptions import PartialOutError
from partialout.validation import make_parameter_error, validate_integer

_SCATTER_KINDS = ("overlay", "residual", "compare", "marginal", "stages", "grid", "instrument")
PLOT_KINDS = (*_SCATTER_KINDS, "removal", "means", "shares", "3d")
_MAX_BINS = 1_000
_MAX_LABELED_ROWS = 30
_DEFAULT_LABELED_ROW_COUNT = 5

# The plot kinds that support each option. Options not listed apply to every kind.
KINDS_BY_OPTION = frozendict(
    {
        "add_mean": (*(kind for kind in _SCATTER_KINDS if kind != "marginal"), "3d"),
        **dict.fromkeys(("color", "label", "trim"), (*_SCATTER_KINDS, "removal", "3d")),
        **dict.fromkeys(("points", "within"), _SCATTER_KINDS),
        "bins": (*_SCATTER_KINDS, "shares"),
        "top": (*_SCATTER_KINDS, "removal"),
        "equal_scales": ("compare", "marginal", "stages", "grid", "removal", "instrument"),
        "terms": ("marginal", "grid"),
        "control": ("3d",),
        "z_label": ("3d",),
    }
)


@dataclass(frozen=True)
class PlotOptions:
    """The options of `Fit.plot` and `Fit.plot3d`. None selects the plot kind's default."""

    add_mean: bool | None = None
    color: Hashable | None = None
    label: Hashable | None = None
    top: int | None = None
    bins: int | None = None
    points: bool = True
    trim: bool = True
    within: bool = False
    equal_scales: bool | None = None
    terms: str | Sequence[str] | None = None
    control: str | None = None
    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None
    z_label: str | None = None
    caption: bool | str = True

    def __post_init__(self) -> None:
        """Raise `PartialOutError` if an option is invalid or conflicts with another."""
        for option_name, minimum, maximum in (
            ("bins", 1, _MAX_BINS),
            ("top", 0, _MAX_LABELED_ROWS),
        ):
            if getattr(self, option_name) is not None:
                validate_integer(option_name, getattr(self, option_name), minimum, maximum)
        for option_name in ("color", "label"):
            value = getattr(self, option_name)
            if isinstance(value, bool) or not isinstance(value, str | Integral | None):
                raise make_parameter_error(option_name, "the name of one column", value)
        if not self.points and self.color is not None:
            raise PartialOutError(
                "color cannot be combined with points=False. Omit one of them.",
                code="conflicting_parameters",
            )
        if self.within and self.color is None:
            raise PartialOutError(
                "within=True requires color, which defines the groups. Set color to a categorical "
                "column.",
                code="missing_required_parameter",
            )

    @property
    def labeled_row_count(self) -> int:
        """The number of influential rows to label.

        It is `top` if that is set. Otherwise it is `_DEFAULT_LABELED_ROW_COUNT` if `label` is set,
        and 0 if it is not.
        """
        return (
            self.top
            if self.top is not None
            else 0
            if self.label is None
            else _DEFAULT_LABELED_ROW_COUNT
        )


def find_inapplicable_options(kind: str, raw_options: Mapping[str, Any]) -> list[str]:
    """Return the names of the non-default `raw_options` that the plot `kind` does not support."""
    return [
        field.name
        for field in fields(PlotOptions)
        if raw_options.get(field.name, field.default) is not field.default
        and kind not in KINDS_BY_OPTION.get(field.name, PLOT_KINDS)
    ]
