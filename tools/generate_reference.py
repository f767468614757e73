"""Write docs/reference.md from the public docstrings: `python tools/generate_reference.py`.

A public name or parameter that no docstring describes is an error.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

PROJECT_ROOT = Path(__file__).parents[1]
REFERENCE_PATH = PROJECT_ROOT / "docs/reference.md"
MAX_SIGNATURE_WIDTH = 88

INTRODUCTION = """\
<!-- Generated from the docstrings by `python tools/generate_reference.py`. Do not edit. -->

# Reference

This page describes every public name of `import partialout as po`; `help()` shows the same text.
[The command](command.md) lists the subcommands.

A *frame* is a data frame of the input's library, or a polars frame for a file. In a result's table,
`n` counts the observations, `se` is the standard error, `low` to `high` is the confidence interval,
`p` is the two-sided p value, and `vcov` names the covariance estimator. The type `ColumnNames` is
one column name or a list of them, and `ColumnSelection` also allows compiled regular expressions.
Result types are exported for annotations and `isinstance`; only the library constructs them.
"""

# Other exported names go under "Functions" or "Result types".
FIRST_NAMES = ("fit", "Fit")
ERROR_TYPES = ("PartialOutError", "Mend")
BASE_CLASSES = (
    "rendering.documents.printable.Printable",
    "rendering.plottable.Plottable",
    "diagnostics.base.CheckResult",
)
# Types that are not exported, but that an attribute of a result returns.
ATTRIBUTE_TYPES = ("diagnostics.verdicts.Verdict", "file_preview.ColumnPreview")
# The methods through which a result describes itself to the renderers.
RENDERING_METHODS = frozenset({"build_chart", "build_document", "build_evidence"})


def format_link(name: str) -> str:
    """Return a Markdown link to the heading `name` on this page."""
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def format_item(name: str, description: str, annotation: object = None) -> str:
    """Return a list item with `name`, its type unless that is `Any`, and `description`."""
    type_text = "" if str(annotation) in ("None", "Any") else f" (`{annotation}`)"
    return f"- **`{name}`**{type_text}: {' '.join(description.split())}"


def format_signature(name: str, function: griffe.Function) -> str:
    """Return a code block with the signature of `function`, called as `name`."""
    items = []
    for parameter in function.parameters:
        if parameter.name == "self":
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in items:
            items.append("*")
        item = f"{parameter.name}: {parameter.annotation}"
        if parameter.kind is griffe.ParameterKind.var_keyword:
            item = f"**{item}"
        elif parameter.default is not None:
            item += f" = {parameter.default}".replace("'", '"')
        items.append(item)
    returns = "" if function.name == "__init__" else f" -> {function.returns}"
    signature = f"{name}({', '.join(items)}){returns}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = f"{name}(\n{''.join(f'    {item},\n' for item in items)}){returns}"
    return f"```py\n{signature}\n```"  # Not "python", which marks an example that the tests run.


def iter_docstring_blocks(definition: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks of the docstring of `definition`, except for its attributes."""
    if definition.docstring is None:
        raise ValueError(f"{definition.path} has no docstring.")
    for section in definition.docstring.parse("google", warnings=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters":
                yield "\n".join(format_item(item.name, item.description) for item in section.value)
            case "returns":
                yield "**Returns:** " + " ".join(item.description for item in section.value)
            case "raises":
                for item in section.value:
                    yield f"**Raises** `{item.annotation}`: {item.description}"


def iter_function_blocks(name: str, function: griffe.Function, depth: int) -> Iterator[str]:
    """Yield the heading `name` at `depth`, and the signature and description of `function`."""
    blocks = list(iter_docstring_blocks(function))
    for parameter in function.parameters:
        if parameter.name != "self" and not re.search(rf"`{parameter.name}\b", " ".join(blocks)):
            raise ValueError(f"The docstring of {function.path} omits {parameter.name}.")
    yield f"{'#' * depth} `{name}`"
    yield format_signature(name, function)
    yield from blocks


def iter_class_blocks(name: str, cls: griffe.Class, linked_names: set[str]) -> Iterator[str]:
    """Yield the description, attributes and methods of `cls`.

    Members that it inherits from a class in `linked_names` are replaced by a link to that class.
    """
    yield f"### `{name}`"
    if "Args:" in cls.docstring.value:
        yield format_signature(name, cls["__init__"])
    yield from iter_docstring_blocks(cls)
    if bases := [base.name for base in cls.mro() if base.name in linked_names]:
        yield f"It also has the members of {', '.join(map(format_link, bases))}."
    if name != "Fit" and bases and "build_chart" in cls.members:
        chart_docstring = cls["build_chart"].docstring.value
        if not cls["build_chart"].has_labels("abstractmethod") and "plot" not in cls.members:
            yield chart_docstring.replace("Return", "`plot()` draws", 1)
    items = {
        attribute.name: format_item(attribute.name, attribute.description, attribute.annotation)
        for section in cls.docstring.parse("google", warnings=False)
        if section.kind.value == "attributes"
        for attribute in section.value
    }
    methods = []
    for member_name, member in (cls.members | cls.inherited_members).items():
        if member_name.startswith("_") or member_name in {*RENDERING_METHODS, *items}:
            continue
        if member.inherited and member.final_target.parent.name in linked_names:
            continue
        if member.is_function:
            methods.append(member)
            continue
        docstrings = [
            owner.members[member_name].docstring
            for owner in (cls, *cls.mro())
            if member_name in owner.members and owner.members[member_name].docstring
        ]
        if docstrings:
            items[member_name] = format_item(member_name, docstrings[0].value, member.annotation)
        elif member.annotation is not None:  # Otherwise it is a parameter that __init__ stores.
            raise ValueError(f"{member.path} has no docstring.")
    if items:
        yield "\n".join(items.values())
    for method in methods:
        yield from iter_function_blocks(f"{name}.{method.name}", method, 4)


def render_reference() -> str:
    """Return the text of docs/reference.md for the source in this repository."""
    package = griffe.load("partialout", search_paths=[PROJECT_ROOT / "src"], allow_inspection=False)

    def select_by_name(*paths: str) -> dict[str, griffe.Object]:
        # The prefix gives `fit` and `Fit` different anchors.
        return {
            ("po." if package[path].is_function else "") + package[path].name: package[path]
            for path in paths
        }

    other_names = [name for name in package.exports if name not in FIRST_NAMES + ERROR_TYPES]
    function_names = [name for name in other_names if package[name].is_function]
    type_names = [name for name in other_names if name not in function_names]
    sections = {
        "Fitting a model": select_by_name(*FIRST_NAMES),
        "Functions": select_by_name(*function_names),
        "scikit-learn": {"sklearn.Residualizer": package["sklearn.Residualizer"]},
        "Members that results share": select_by_name(*BASE_CLASSES),
        "Result types": dict(sorted(select_by_name(*type_names, *ATTRIBUTE_TYPES).items())),
        "Errors": select_by_name(*ERROR_TYPES),
    }
    linked_names = {name for definitions in sections.values() for name in definitions}
    contents = [
        f"- **{title}:** {', '.join(map(format_link, definitions))}"
        for title, definitions in sections.items()
    ]
    blocks = [INTRODUCTION.rstrip(), "\n".join(contents)]
    for title, definitions in sections.items():
        blocks.append(f"## {title}")
        for name, definition in definitions.items():
            if definition.is_function:
                blocks += iter_function_blocks(name, definition, 3)
            else:
                blocks += iter_class_blocks(name, definition, linked_names)
    toolkit = package["toolkit"]
    blocks += ["## `partialout.toolkit`", toolkit.docstring.value]
    blocks.append(
        "\n".join(
            format_item(name, module.docstring.lines[0])
            for name, module in sorted(toolkit.modules.items())
        )
    )
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
