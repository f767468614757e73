"""Assembly of the explorer's template, styles, scripts and data into one HTML file."""

from dataclasses import asdict

from scipy.special import stdtrit

from partialout.rendering.pages import build_page
from partialout.teaching.causal_models import CAUSAL_MODELS, CausalModel
from partialout.teaching.explorer.settings import (
    CUSTOM_SETTINGS_TEXT,
    PRESETS,
    ROW_COUNT_SLIDER,
    SLIDERS,
    STRENGTH_SLIDER,
)

# The scripts are concatenated in this order into one module.
SCRIPT_FILES = [
    "model.js",
    "svg.js",
    "chart2d.js",
    "chart3d.js",
    "link.js",
    "display.js",
    "controls.js",
]


def build_explorer_page() -> str:
    """Return the explorer as self-contained HTML, which needs no server, network or Python."""
    slider = ROW_COUNT_SLIDER
    critical_values = {
        n: {"raw": stdtrit(n - 2, 0.975), "adjusted": stdtrit(n - 3, 0.975)}
        for n in range(int(slider.low), int(slider.high) + 1, int(slider.step))
    }
    return build_page(
        "partialout.teaching.explorer",
        "explorer.html",
        title="What does “controlling for z” do?",
        styles=["explorer.css"],
        scripts=SCRIPT_FILES,
        data={
            "sliders": [asdict(slider) for slider in SLIDERS],
            "presets": [asdict(preset) for preset in PRESETS],
            "scenarios": [_serialize_causal_model(model) for model in CAUSAL_MODELS.values()],
            "criticalValues": critical_values,
        },
        sliders=SLIDERS,
        presets=PRESETS,
        custom_settings_text=CUSTOM_SETTINGS_TEXT,
        scenarios=CAUSAL_MODELS.values(),
    )


def _serialize_causal_model(model: CausalModel) -> dict[str, object]:
    """Return `model` as JSON-compatible data, with its true effects and verdicts.

    `effects` has a key for each step of the strength slider. `verdicts` has an entry for strength 0
    and one for any other; each is keyed by the comma-separated slopes that cover the true effect.
    """
    step_indices = range(round(STRENGTH_SLIDER.high / STRENGTH_SLIDER.step) + 1)
    effects = {
        f"{i * STRENGTH_SLIDER.step:g}": model.compute_total_effect(i * STRENGTH_SLIDER.step)
        for i in step_indices
    }
    verdicts = [
        {
            ",".join(covering_slopes): model.format_verdict(strength, covering_slopes)
            for covering_slopes in ([], ["raw"], ["adjusted"], ["raw", "adjusted"])
        }
        for strength in (0, 1)
    ]
    return asdict(model) | {"grouped": model.is_grouped, "effects": effects, "verdicts": verdicts}
