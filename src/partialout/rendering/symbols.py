"""Text utilities shared by the renderers: escaping, transliteration and math tokenization."""

import re
import unicodedata
from collections.abc import Iterator

# Control characters can issue terminal commands, and bidirectional overrides reorder nearby text.
_CONTROL_CHARACTER_PATTERN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_LINE_BREAK_PATTERN = re.compile("\r\n|[\t\n\r\u2028\u2029]")
_MATH_TOKEN_PATTERN = re.compile(
    r"\[(?P<numerator>[^]]*)\](?= / \[)| / \[(?P<denominator>[^]]*)\]"
    r"|_(?P<subscript>[a-z\d]+(?:,[a-z])?)"
    r"|(?P<number>\d+(?:,\d{3})*(?:\.\d+)?(?:e−?\d+)?)"
    r"|(?P<word>n/a|[A-Za-z]{2,}(?![\u0300-\u036f]))"
    r"|(?P<letter>[A-Za-z][\u0300-\u036f]?)"
    r"|(?P<sign>.)"
)
_NUMERIC_CELL_PATTERN = re.compile(r"[-+<>\[(]*[\d∞][-+\d∞.,e%()\[\] ]*\*{0,3}")
_ASCII_REPLACEMENTS = frozendict(
    {
        **dict(zip("−–—×·≈‘’“”′✓⋮", "---**~''\"\"'x:", strict=True)),
        "≠": "!=",
        "≤": "<=",
        "≥": ">=",
        "→": "->",
        "±": "+/-",
        "²": "^2",
        "³": "^3",
        "Σ": "sum ",
        "√": "sqrt ",
        "∞": "inf",
        "β": "beta",
        "ŷ": "y_hat",
        "ȳ": "y_bar",
        "\u0302": "_hat",
        "\u0304": "_bar",
        "\u0303": "_tilde",
    }
)


def transliterate_for_encoding(text: str, encoding: str) -> str:
    """Return `text` with each character that `encoding` cannot represent replaced by ASCII.

    A character that has no ASCII equivalent is replaced by its escape sequence.
    """

    def transliterate_character(character: str) -> str:
        if character.encode(encoding, "ignore"):
            return character
        ascii_equivalent = (
            unicodedata.normalize("NFKD", character).encode("ascii", "ignore").decode()
        )
        return _ASCII_REPLACEMENTS.get(character) or ascii_equivalent or ascii(character)[1:-1]

    return "".join(map(transliterate_character, text))


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with its control characters replaced by escape sequences.

    Tabs and line breaks become spaces instead.
    """
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER_PATTERN.sub(
        lambda match: ascii(match[0])[1:-1], _LINE_BREAK_PATTERN.sub(" ", text)
    )


def iter_math_tokens(math_text: str) -> Iterator[tuple[str, str]]:
    """Yield (kind, text) for each token of `math_text`, in the notation of `documents.Math`.

    The kinds are the group names of `_MATH_TOKEN_PATTERN`. The text of a "subscript", "numerator"
    or "denominator" must be tokenized recursively. A letter's hat or bar follows it as a combining
    mark, and a hyphen becomes a minus sign.
    """
    # Only letters are decomposed: NFD would split "≠" into "=" and a combining slash.
    decomposed_characters = (
        unicodedata.normalize("NFD", character) if character.isalpha() else character
        for character in escape_control_characters(math_text)
    )
    for match in _MATH_TOKEN_PATTERN.finditer("".join(decomposed_characters).replace("-", "−")):
        yield str(match.lastgroup), match[str(match.lastgroup)]


def is_numeric_cell(cell: object) -> bool:
    """Return whether `cell` is a string of formatted numbers, such as "-1.5**" or "[2, 3]"."""
    return isinstance(cell, str) and _NUMERIC_CELL_PATTERN.fullmatch(cell) is not None
