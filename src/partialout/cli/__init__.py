"""The `partialout` command. It uses only the public API; `--help` loads no heavy library.

`entry_point` has `main`. `fit_commands`, `diagnostic_commands` and `teaching_commands` define the
subcommands, with the options in `options`, `model_options` and `output_options`.
"""

from partialout.cli.entry_point import main

__all__ = ["main"]
