"""The option that selects many columns by a wildcard pattern."""

import fnmatch
import re

from click import Option

from partialout.cli.options import make_repeatable_option


def make_pattern_option(usage: str, action: str) -> Option:
    """Return a repeatable option whose wildcard patterns are parsed as regular expressions.

    `action` begins the help text, as in "Also residualize the columns".
    """
    return make_repeatable_option(
        usage,
        f"{action} whose names match this pattern, such as 'gene_*'.",
        type=lambda pattern: re.compile(rf"\A{fnmatch.translate(pattern)}"),
    )
