"""Colors that remain distinguishable under the common types of color blindness."""

# Okabe and Ito's hues.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY = "#56b4e9"
VERMILION = "#d55e00"

WHITE = "#ffffff"
TEXT_COLOR = "#1f2933"
MUTED_TEXT_COLOR = "#5b6670"
GRAY = "#9aa3ab"
GRIDLINE_COLOR = "#eceef0"

RAW_COLOR = VERMILION
ADJUSTED_COLOR = BLUE

CATEGORY_COLORS = (BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, "#332288", "#8c6d31")
# Viridis without its final yellow, which has too little contrast on white.
SEQUENTIAL_COLORS = ("#440154", "#453581", "#34618d", "#24878e", "#25ac82", "#67cc5c", "#cae11f")
DIVERGING_COLORS = ("#9c4200", VERMILION, "#efb48a", "#f1f1f1", "#93c4e0", BLUE, "#004c78")


def darken_color(color: str) -> str:
    """Return a darker variant of `color`, for a line that must contrast with such points."""
    return "#" + bytes(round(0.72 * channel) for channel in bytes.fromhex(color[1:])).hex()


def get_category_color(code: int) -> str:
    """Return the color of category `code`. A negative code (missing or pooled) is gray."""
    return GRAY if code < 0 else CATEGORY_COLORS[code % len(CATEGORY_COLORS)]
