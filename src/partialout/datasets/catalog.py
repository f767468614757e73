"""The names and file paths of the bundled example data sets."""

from pathlib import Path

from partialout.execution.fork_guard import validate_polars_usable
from partialout.validation import validate_choice

EXAMPLE_NAMES = ("students", "penguins", "statecrime", "gapminder")
EXAMPLE_PREFIX = "example:"


def get_example_path(name: str) -> Path:
    """Return the path of the CSV file of the example `name`.

    Raise if `name` is not in `EXAMPLE_NAMES`, or if polars is unusable in this process after a
    fork.
    """
    validate_choice("name", name, EXAMPLE_NAMES)
    validate_polars_usable()  # Every caller reads the file with polars next.
    return Path(__file__).with_name(f"{name}.csv")
