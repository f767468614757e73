"""The bundled data sets on the start screen, each with an initial model."""

from typing import Any, NamedTuple


class ExampleDataset(NamedTuple):
    """A bundled data set, with the text of its button and its initial form fields."""

    file: str
    title: str
    description: str
    model_fields: dict[str, Any]

    @property
    def choices(self) -> dict[str, Any]:
        """The form state that opens this example, as JSON fields."""
        return {"file": self.file, **self.model_fields}


EXAMPLES = (
    ExampleDataset(
        "example:penguins",
        "Are longer bills deeper?",
        "344 penguins. Gorman and Palmer Station LTER.",
        {"y": "bill_depth_mm", "x": "bill_length_mm", "controls": ["species"]},
    ),
    ExampleDataset(
        "example:gapminder",
        "Do people live longer where incomes are higher?",
        "142 countries, 1952 to 2007. Gapminder, CC BY 4.0.",
        {
            "y": "lifeExp",
            "x": "gdpPercap",
            "controls": ["country", "year"],
            "forms": {"gdpPercap": "log", "year": "groups"},
            "cluster": "country",
        },
    ),
    ExampleDataset(
        "example:statecrime",
        "Do poorer states have more murders?",
        "The US states and DC in 2009. Statistical Abstract.",
        {"y": "murder", "x": "poverty", "controls": ["urban", "single"]},
    ),
    ExampleDataset(
        "example:students",
        "Does studying raise scores?",
        "5 made-up students: points y, hours x, prior score z.",
        {"y": "y", "x": "x", "controls": ["z"]},
    ),
)
