"""Assertions on errors by their code, so that no test depends on the wording of a message."""

import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

import partialout as po


@cache
def collect_error_codes():
    """Return the set of string literals passed as `code=` in the package's source files."""
    paths = Path(po.__file__).parent.rglob("*.py")
    source = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    return frozenset(re.findall(r'\bcode="(\w+)"', source))


def has_code(error, code):
    """Return whether `error.code` equals `code`.

    Raise `AssertionError` if `code` does not occur in the package's source, which detects a
    misspelled or removed code.
    """
    assert code in collect_error_codes(), f"the source has no error code {code!r}"
    return error.code == code


@contextmanager
def raises_error(code, *fragments, parameter=None):
    """Assert that the block raises a PartialOutError with `code`; yield pytest's ExceptionInfo.

    Each of `fragments` must be a substring of the error message. If `parameter` is not None, it
    must equal the error's `parameter` attribute.
    """
    with pytest.raises(po.PartialOutError) as caught:
        yield caught
    error = caught.value
    assert has_code(error, code), f"expected {code!r}; got {error.code!r}: {error}"
    for fragment in fragments:
        assert fragment in str(error)
    if parameter is not None:
        assert error.parameter == parameter
