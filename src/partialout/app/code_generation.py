"""Generation of the shell command and Python script that reproduce the page's result."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from partialout.toolkit.text import format_python_call

_FLAG_BY_KEYWORD = frozendict(
    y="-y",
    x="-x",
    controls="--control",
    moderators="--moderator",
    summary_rows="--summary-rows",
    aggregates_only="--aggregates-only",
)
_MAX_LINE_WIDTH = 76


def format_shell_command(
    subcommand: Sequence[str], data_path: str, keywords: Mapping[str, Any]
) -> str:
    """Format a command such as `partialout fit shops.csv -y sales -x ads` for the local shell."""
    arguments = [
        "partialout",
        *subcommand,
        f"./{data_path}" if data_path.startswith("-") and data_path != "-" else data_path,
    ]
    for keyword, value in keywords.items():
        flag = _FLAG_BY_KEYWORD.get(keyword, f"--{keyword}")
        if value is True:
            arguments.append(flag)
        elif keyword == "na":
            for column, markers in value.items():
                for marker in markers:
                    arguments += ["--na-in", column, marker]
        elif isinstance(value, tuple):
            arguments += [flag, *value]
        elif keyword == "labels":
            for name, label in value.items():
                arguments += [flag, f"{name}={label}"]
        else:
            for flag_value in value if isinstance(value, list) else [value]:
                arguments += [flag, flag_value]
    return (
        " ".join(map(_quote_for_windows, arguments)) if os.name == "nt" else shlex.join(arguments)
    )


def format_python_script(data_path: str, keywords: Mapping[str, Any], method_call: str = "") -> str:
    """Format a script that prints the fit, or the result of a `method_call` such as ".by('g')"."""
    fit_call = format_python_call(
        "fit = po.fit", (), {"data": data_path, **keywords}, _MAX_LINE_WIDTH
    )
    return f"import partialout as po\n\n{fit_call}\nprint(fit{method_call})"


def format_slopes_statement(data_path: str, keywords: Mapping[str, Any]) -> str:
    """Format the statements that print `fit_slopes`, to follow `format_python_script`."""
    call = format_python_call(
        "slopes = po.fit_slopes", (), {"data": data_path, **keywords}, _MAX_LINE_WIDTH
    )
    return f"{call}\nprint(slopes)"


def _quote_for_windows(argument: str) -> str:
    """Quote `argument` for the Command Prompt, unless it has only word and path characters.

    Inner quotes are doubled rather than backslash-escaped, so that operators such as > stay quoted.
    """
    if re.fullmatch(r"[\w./:\\-]+", argument):
        return argument
    escaped_argument = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", argument)
    return f'"{escaped_argument}"'
