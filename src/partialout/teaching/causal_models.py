"""The causal models of the scenarios, each defined once as structural equations.

The samples of `po.scenario` and of the explorer, the diagrams' arrows and the true effects are all
derived from these equations. At strength 0, z does not affect the slope in any model.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

type DiagramPosition = tuple[float, float]
SLOPE_KINDS = ("raw", "adjusted")


@dataclass(frozen=True)
class CausalTerm:
    """One term of an equation: coefficient × (variable ** power − center).

    If it is `adjustable`, the term is also multiplied by the strength.
    """

    coefficient: float
    variable: str
    _: KW_ONLY
    adjustable: bool = True
    power: Literal[1, 2] = 1
    center: float = 0

    def scale_coefficient(self, strength: float) -> float:
        """Return the coefficient, multiplied by `strength` if the term is `adjustable`."""
        return self.coefficient * (strength if self.adjustable else 1)

    def __str__(self) -> str:
        """Format the term, for example as "+ 2s·(z² − 1)", where s is the strength."""
        variable_text = self.variable + ("²" if self.power == 2 else "")
        if self.center:
            variable_text = f"({variable_text} − {self.center:g})"
        magnitude_text = "" if abs(self.coefficient) == 1 else f"{abs(self.coefficient):g}"
        return (
            f"{'−' if self.coefficient < 0 else '+'} "
            f"{magnitude_text}{'s·' * self.adjustable}{variable_text}"
        )


@dataclass(frozen=True)
class CausalVariable:
    """A variable of a causal model, whose value is the sum of its `causes` and a noise term.

    For the distributions "normal" and "uniform", the noise has mean 0 and standard deviation
    `noise_scale`. For "groups", it alternates between 0 and 1 from row to row. `position` is the
    (x, y) location of the variable's node in the causal diagram.
    """

    name: str
    position: DiagramPosition
    causes: tuple[CausalTerm, ...] = ()
    _: KW_ONLY
    distribution: Literal["normal", "uniform", "groups"] = "normal"
    noise_scale: float = 1

    @property
    def is_observed(self) -> bool:
        """Whether the variable is a column of the scenario's data."""
        return self.name in ("x", "y", "z")

    def draw_noise(self, generator: np.random.Generator, row_count: int) -> np.ndarray:
        """Return `row_count` values of the noise term, drawn from `generator`.

        For the distribution "groups", the values alternate between 0 and 1, and nothing is drawn.
        """
        if self.distribution == "groups":
            return np.arange(row_count) % 2
        if self.distribution == "uniform":
            return self.noise_scale * 3**0.5 * generator.uniform(-1, 1, row_count)
        return self.noise_scale * generator.standard_normal(row_count)

    def __str__(self) -> str:
        """Format the variable's structural equation."""
        noise_text = {"normal": "noise", "uniform": "uniform noise", "groups": "0 or 1"}[
            self.distribution
        ]
        noise_text = noise_text if self.noise_scale == 1 else f"{self.noise_scale:g}·{noise_text}"
        return f"{self.name} = " + " ".join(
            [*map(str, self.causes), f"+ {noise_text}"]
        ).removeprefix("+ ")


@dataclass(frozen=True)
class CausalModel:
    """The structural equations of a scenario, with `variables` in topological order.

    `biased_slopes` lists the `SLOPE_KINDS` that are biased at any positive strength, and
    `explanation` is the clause that says why.
    """

    name: str
    title: str
    description: str
    variables: tuple[CausalVariable, ...]
    biased_slopes: tuple[str, ...]
    explanation: str

    @property
    def is_grouped(self) -> bool:
        """Whether any of the model's variables is a binary group indicator."""
        return any(variable.distribution == "groups" for variable in self.variables)

    def draw_sample(self, strength: float, n: int, seed: int) -> dict[str, np.ndarray]:
        """Simulate `n` rows with the random `seed`, and return each variable's values by name.

        `strength` multiplies the coefficients of the adjustable terms. The result includes the
        unobserved variables.
        """
        # Each variable has a separate random stream, so increasing `n` keeps the earlier rows.
        generators = np.random.default_rng(seed).spawn(len(self.variables))
        values_by_variable: dict[str, np.ndarray] = {}
        for variable, generator in zip(self.variables, generators, strict=True):
            values_by_variable[variable.name] = variable.draw_noise(generator, n) + sum(
                cause.scale_coefficient(strength)
                * (values_by_variable[cause.variable] ** cause.power - cause.center)
                for cause in variable.causes
            )
        return values_by_variable

    def compute_total_effect(self, strength: float) -> float:
        """Return the total effect of x on y at `strength`, by path tracing.

        This assumes that no path from x passes through a squared term.
        """
        effect_by_variable: dict[str, float] = {}
        for variable in self.variables:
            propagated_effect = sum(
                cause.scale_coefficient(strength) * effect_by_variable[cause.variable]
                for cause in variable.causes
            )
            effect_by_variable[variable.name] = 1.0 if variable.name == "x" else propagated_effect
        return effect_by_variable["y"]

    def format_verdict(self, strength: float, covering_slopes: Sequence[str]) -> str:
        """Return sentences on what one sample shows, and then on which slopes are biased and why.

        `covering_slopes` lists the `SLOPE_KINDS` whose 95% interval contains the true effect in the
        sample. Where that disagrees with the model's bias, a sentence gives the reason.
        """
        biased_slopes = self.biased_slopes if strength else ()
        explanation = (
            self.explanation if strength else "at strength 0, z has no bearing on x or on y."
        )
        undetected_slopes = [kind for kind in biased_slopes if kind in covering_slopes]
        chance_slopes = [
            kind for kind in SLOPE_KINDS if kind not in (*biased_slopes, *covering_slopes)
        ]

        def select_phrase(kinds: Sequence[str], *phrases: str) -> str:
            """Return the phrase for 0, 1 or 2 `kinds`, with a single kind substituted for {}."""
            return phrases[len(kinds)].format(*kinds)

        return "".join([
            select_phrase(
                covering_slopes,
                "In this sample, neither 95% interval contains the true effect. ",
                "In this sample, only the {} slope’s 95% interval contains the true effect. ",
                "In this sample, both 95% intervals contain the true effect. ",
            ),
            select_phrase(
                chance_slopes,
                "",
                "The {} interval misses by chance, as 1 in 20 does. ",
                "Both miss by chance, as 1 interval in 20 does. ",
            ),
            "Over many samples, ",
            select_phrase(
                [kind for kind in SLOPE_KINDS if kind not in biased_slopes],
                "both slopes are biased",
                "only the {} slope is right on average",
                "both slopes are right on average",
            ),
            f": {explanation}",
            select_phrase(
                undetected_slopes,
                "",
                " This sample is too small to show the {} slope’s bias.",
                " This sample is too small to show either bias.",
            ),
        ])  # fmt: skip

    def list_arrows(self) -> list[tuple[DiagramPosition, DiagramPosition, bool]]:
        """Return (cause position, effect position, is adjustable) for each arrow of the diagram."""
        position_by_variable = {variable.name: variable.position for variable in self.variables}
        return [
            (position_by_variable[cause.variable], variable.position, cause.adjustable)
            for variable in self.variables
            for cause in variable.causes
        ]


_LEFT_POSITION = (0, 0)
_RIGHT_POSITION = (2, 0)
_TOP_POSITION = (1, 0.8)
_TOP_RIGHT_POSITION = (2, 0.8)
_DIRECT_EFFECT_TERM = CausalTerm(1, "x", adjustable=False)

_MODEL_DEFINITIONS = (
    CausalModel(
        "confounder",
        "Confounder",
        "Study (x) raises marks (y), and keenness (z) raises both.",
        (
            CausalVariable("z", _TOP_POSITION),
            CausalVariable("x", _LEFT_POSITION, (CausalTerm(1, "z"),)),
            CausalVariable("y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM, CausalTerm(2, "z"))),
        ),
        ("raw",),
        "z causes both x and y, so the raw slope credits x with some of z’s work.",
    ),
    CausalModel(
        "mediator",
        "Mediator",
        "Exercise (x) lifts mood (y), partly by improving sleep (z).",
        (
            CausalVariable("x", _LEFT_POSITION),
            CausalVariable("z", _TOP_POSITION, (CausalTerm(1, "x"),)),
            CausalVariable("y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM, CausalTerm(1, "z"))),
        ),
        ("adjusted",),
        "part of x’s effect passes through z, and adjusting takes that "
        "part away, leaving only the direct effect.",
    ),
    CausalModel(
        "collider",
        "Collider",
        "Practice (x) improves playing (y), and a teacher’s grade (z) rewards both.",
        (
            CausalVariable("x", _LEFT_POSITION),
            CausalVariable("y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM,)),
            CausalVariable("z", _TOP_POSITION, (CausalTerm(1, "x"), CausalTerm(1, "y"))),
        ),
        ("adjusted",),
        "x and y both raise z, so at the same z more of one leaves less "
        "room for the other, and adjusting pulls the slope down.",
    ),
    CausalModel(
        "noisy_control",
        "Noisy control",
        "Keenness (u) raises both study (x) and marks (y), but we have only a rough survey of "
        "it (z).",
        (
            CausalVariable("u", _TOP_POSITION),
            CausalVariable(
                "z", _TOP_RIGHT_POSITION, (CausalTerm(1, "u", adjustable=False),), noise_scale=0.7
            ),
            CausalVariable("x", _LEFT_POSITION, (CausalTerm(1, "u"),)),
            CausalVariable("y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM, CausalTerm(2, "u"))),
        ),
        SLOPE_KINDS,
        "z measures the unseen confounder u with error, so adjusting "
        "removes only part of the bias.",
    ),
    CausalModel(
        "curved",
        "Curved confounder",
        "Demand (x) raises power’s price (y); very low or high temperature (z) raises both.",
        (
            CausalVariable("z", _TOP_POSITION, distribution="uniform"),
            CausalVariable("x", _LEFT_POSITION, (CausalTerm(1, "z", power=2, center=1),)),
            CausalVariable(
                "y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM, CausalTerm(2, "z", power=2, center=1))
            ),
        ),
        SLOPE_KINDS,
        "z acts through its square, and removing a straight line in z "
        "leaves that curve in until z² is a control too.",
    ),
    CausalModel(
        "simpson",
        "Simpson’s groups",
        "A drug (x) aids recovery (y), but severe cases (z = 1) get more and do worse.",
        (
            CausalVariable("z", _TOP_POSITION, distribution="groups"),
            CausalVariable("x", _LEFT_POSITION, (CausalTerm(3, "z", center=0.5),), noise_scale=0.7),
            CausalVariable(
                "y", _RIGHT_POSITION, (_DIRECT_EFFECT_TERM, CausalTerm(-7, "z", center=0.5))
            ),
        ),
        ("raw",),
        "it compares rows within a group, while the raw slope also "
        "compares one group with the other.",
    ),
)
CAUSAL_MODELS = frozendict({model.name: model for model in _MODEL_DEFINITIONS})
