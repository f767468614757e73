"""Formatting of lists, counts and calls, shared by error messages and result text."""

import re
from collections.abc import Iterable, Mapping, Sequence

# Matches "firm 6, year 2002", but not "ns(z, df=3)".
_UNBRACKETED_COMMA_PATTERN = re.compile(r"""[^(\["'`]*, """)


def format_list(items: Iterable[object], max_items: int = 6, conjunction: str = "and") -> str:
    """Join `items` as "a, b and c" or, beyond `max_items`, as "a, b and 7 more".

    The separator is a semicolon if an item contains a comma outside brackets and quotes.
    """
    texts = [str(item) for item in items]
    if len(texts) > max_items:
        texts = [*texts[: max_items - 1], f"{len(texts) - max_items + 1:,} more"]
    if len(texts) < 2:
        return "".join(texts)
    if any(map(_UNBRACKETED_COMMA_PATTERN.match, texts)):
        return f"{'; '.join(texts[:-1])}; {conjunction} {texts[-1]}"
    return f"{', '.join(texts[:-1])} {conjunction} {texts[-1]}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_row_numbers(rows: Sequence[int], label: str) -> str:
    """Return the row numbers `rows` as a phrase, such as "rows 10 ('A Total') and 19".

    A non-empty `label` is quoted after the first number. More than 12 numbers are abbreviated.
    """
    number_texts = [f"{row_number:,}" for row_number in rows]
    if label:
        number_texts[0] += f" ({label!r})"
    return f"{'row' if len(rows) == 1 else 'rows'} {format_list(number_texts, max_items=12)}"


def format_python_call(
    function_name: str,
    positional_arguments: Iterable[str],
    keywords: Mapping[str, object],
    width: int,
) -> str:
    """Return the source code of a call to `function_name`.

    `positional_arguments` are source code, and the values of `keywords` are formatted with `repr`.
    The call is on one line if it fits in `width` characters, and otherwise has one argument per
    line.
    """
    arguments = [*positional_arguments, *(f"{name}={value!r}" for name, value in keywords.items())]
    single_line_call = f"{function_name}({', '.join(arguments)})"
    if len(single_line_call) <= width:
        return single_line_call
    return "\n".join([f"{function_name}(", *(f"    {argument}," for argument in arguments), ")"])


def lowercase_first_letter(text: str) -> str:
    """Return `text` with a lowercase first letter, so that it can continue a sentence."""
    return text[:1].lower() + text[1:]


def join_sentences(*sentences: str | None) -> str:
    """Join `sentences` with spaces, skipping those that are empty or None."""
    return " ".join(filter(None, sentences))


def parse_year_range(text: str) -> int | None:
    """Return the first year if `text` spans two consecutive years, as 2004-05 does, else None."""
    match = re.fullmatch(r"([0-9]{4})[-–/]([0-9]{2}|[0-9]{4})", text)
    return int(match[1]) if match and str(int(match[1]) + 1).endswith(match[2]) else None
