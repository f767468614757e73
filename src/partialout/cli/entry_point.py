"""The root command, process setup, and the mapping of errors to exit statuses.

Results are written to standard output, and all other messages to standard error.
"""

import atexit
import gc
import io
import os
import sys
from typing import NoReturn

import click

from partialout import PartialOutError
from partialout.cli import correlation_commands, fit_commands, slope_commands, teaching_commands
from partialout.cli.diagnostic_commands import ASK_HELP, build_ask_commands
lazy from partialout.toolkit.text import escape_control_characters

_PROGRAM_HELP = (
    'See what "controlling for z" did to a slope.\n\n'
    "\b\nTry: partialout app\n"
    'Or:  partialout fit example:penguins "bill_depth_mm ~ bill_length_mm + species"'
)
_CONTEXT_SETTINGS = frozendict(
    {
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # Also accept Python names, such as first_stage for first-stage.
        "token_normalize_func": lambda token: token.replace("_", "-"),
    }
)


class _OrderedGroup(click.Group):
    """A command group that lists its subcommands in declaration order, not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


_SUBCOMMANDS = (
    fit_commands.run_app,
    fit_commands.run_fit,
    fit_commands.run_report,
    fit_commands.run_residualize,
    slope_commands.run_slopes,
    correlation_commands.run_correlations,
    teaching_commands.run_steps,
    teaching_commands.run_simulate,
    teaching_commands.run_scenario,
    teaching_commands.run_explore,
    _OrderedGroup("ask", build_ask_commands(), help=ASK_HELP),
)
_ROOT_COMMAND = _OrderedGroup(
    "partialout", _SUBCOMMANDS, help=_PROGRAM_HELP, context_settings=dict(_CONTEXT_SETTINGS)
)
click.version_option(package_name="partialout")(_ROOT_COMMAND)


def main() -> None:
    """Run the command in `sys.argv`.

    A `PartialOutError` or `MemoryError` prints one message and exits with status 2. An `OSError`
    exits with status 1, silently if it is a broken pipe.
    """
    arguments = sys.argv[1:]
    # A short run allocates many objects but few reference cycles.
    if arguments[:1] != ["app"]:
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)  # Skip the final garbage collection at exit.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        try:
            # partialout expands globs itself, so click must not expand them on Windows.
            _ROOT_COMMAND(arguments, prog_name="partialout", windows_expand_args=False)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except PartialOutError as error:
        _exit_with_error(str(error), 2)
    except MemoryError:
        _exit_with_error(
            "There is not enough memory. Save the data as Parquet, which is read in chunks.", 2
        )
    except OSError as error:
        if error.filename is not None:
            _exit_with_error(f"Cannot access {error.filename}: {error.strerror}.", 1)
        # Discard the unwritten buffer, which Python would otherwise try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The reader, such as `head`, closed the pipe.
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _exit_with_error(f"Cannot write the output: {error.strerror or error}.", 1)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    """Print `message` to standard error, escaping control characters; exit with `exit_status`."""
    print("Error:", "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    sys.exit(exit_status)
