"""The tokenizer and parser of formulas. `terms` and `expressions` interpret the syntax tree."""

import re
from dataclasses import dataclass, field, replace
from itertools import batched
from math import pi
from typing import NamedTuple, NoReturn

from partialout.column_names import DATE_PART_FUNCTIONS, LABEL_FUNCTIONS
from partialout.exceptions import PartialOutError

MAX_FORMULA_LENGTH = 50_000
MAX_NESTING_DEPTH = 50

_NAME_CHARACTER_PATTERN = r"[\w.\u0300-\u036f]"
_TOKEN_PATTERN = re.compile(
    rf"""\s*(?:
        (?P<number>(?>[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!{_NAME_CHARACTER_PATTERN}))
      | (?P<name>{_NAME_CHARACTER_PATTERN}+)
      | (?P<quoted>`[^`]*`)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<sign>\*\*|%in%|%%|\#\#|&&|\|\||[=!<>]=|\S)
    )""",
    re.VERBOSE,
)
COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
CONDITION_OPERATORS = (*COMPARISON_OPERATORS, "&", "|")
_MEMBERSHIP_OPERATORS = ("in", "%in%", "not")
_OPERATOR_PRECEDENCE = frozendict(
    {"|": 1, "&": 2, "+": 4, "-": 4}
    | dict.fromkeys(COMPARISON_OPERATORS + _MEMBERSHIP_OPERATORS, 3)
    | {"*": 5, "/": 5, "%": 5, ":": 6, "^": 8, "**": 8}
)
_UNARY_PRECEDENCE = 7
_NAMED_CONSTANTS = frozendict({"np.pi": pi, "True": 1.0, "TRUE": 1.0, "False": 0.0, "FALSE": 0.0})
_CLOSING_BRACKETS = frozendict({"(": ")", "[": "]", "{": "}"})
_FUNCTION_ALIASES = frozendict(
    {"ln": "log", "where": "ifelse", "if_else": "ifelse", "tolower": "lower"}
    | dict.fromkeys(("factor", "as.factor", "as_factor", "i", "relevel"), "C")
    | dict.fromkeys(("is.na", "isna", "isnan", "missing"), "is_missing")
)
_LOGICAL_OPERATOR_HINT = "write & for 'and' and | for 'or', as in (a > 0) & (b > 0)"
_UNSUPPORTED_SYNTAX_HINTS = frozendict(
    {
        "##": "for two terms and their interaction, write a * b",
        "#": "for an interaction, write a:b",
        "%%": "for a remainder, write %",
        "=": "to test whether two values are equal, write ==",
        "if": "to use only some rows, pass the condition as where= (--where)",
        **dict.fromkeys(("and", "or", "&&", "||"), _LOGICAL_OPERATOR_HINT),
    }
)
"""By token of R, Stata or Python that is not supported, a hint on the equivalent syntax."""


@dataclass(frozen=True, slots=True)
class FormulaNode:
    """An immutable node of a formula's syntax tree.

    `kind` is "name", "number", "text", "call", "list", "index", "sum", or a binary operator's
    symbol. The instrument block `[x ~ z]` has the kind "~". `children` holds the operands or the
    positional arguments.
    """

    kind: str
    value: str = ""
    """The column name, the literal, the name of the called function, or the signs of a sum."""
    children: tuple[FormulaNode, ...] = ()
    keyword_arguments: tuple[tuple[str, FormulaNode], ...] = ()
    label: str = field(default="", compare=False)
    """The source text of the node. It is ignored in comparisons between nodes."""

    def is_call_to(self, *function_names: str) -> bool:
        """Return whether the node is a call to one of `function_names`."""
        return self.kind == "call" and self.value in function_names


_ZERO_NODE = FormulaNode("number", "0", label="0")


def make_column_node(name: str) -> FormulaNode:
    """Return the node for the literal column `name`, which may contain any character."""
    return FormulaNode("name", name, label=name)


def parse_formula(
    text: str,
) -> tuple[FormulaNode, FormulaNode, FormulaNode | None, FormulaNode | None, FormulaNode | None]:
    """Parse `text` into nodes: (outcome, terms, fixed effects, instrumented term, instruments).

    Each of the last three is None if the formula lacks that part. Instruments are written `y ~
    terms + [x ~ z] | effects` or `y ~ terms | effects | x ~ z`. Raise `PartialOutError` if `text`
    is not a valid formula.
    """
    parser, min_precedence = _FormulaParser(text, "formula"), _OPERATOR_PRECEDENCE["|"]
    if "~" not in text:
        raise PartialOutError(
            f"The formula {text[:80]!r} has no ~. Write it as 'y ~ x + z', with the outcome first.",
            code="formula_without_tilde",
        )
    outcome = parser.parse_expression(min_precedence)
    parser.expect_token("~")
    terms, bar_sections = parser.parse_expression(min_precedence), list[FormulaNode]()
    while len(bar_sections) < 2 and parser.accept_token("|"):
        bar_sections.append(parser.parse_expression(min_precedence))
    instruments = (
        parser.parse_expression(min_precedence)
        if bar_sections and parser.accept_token("~")
        else None
    )
    endogenous_term = None if instruments is None else bar_sections.pop()
    if parser.current_token.text in ("|", "~") or len(bar_sections) > 1:
        parser.raise_syntax_error(
            "its parts are y ~ terms | effects, or with instruments y ~ controls | effects | x ~ z"
            ". Join absorbed effects with +"
        )
    parser.expect_token("")
    if instruments is not None and bar_sections and bar_sections[0] == _ZERO_NODE:
        bar_sections.clear()  # In fixest and felm, 0 denotes no fixed effects.
    if parser.instrument_block_count:
        if parser.instrument_block_count > 1 or instruments is not None:
            raise PartialOutError(
                "The formula specifies instruments more than once. Only one term can be "
                "instrumented; list all its instruments in one block, as in [x ~ z1 + z2].",
                code="multiple_endogenous_terms",
            )
        terms, (endogenous_term, instruments) = _extract_instrument_block(terms)
    return outcome, terms, bar_sections[0] if bar_sections else None, endogenous_term, instruments


def _extract_instrument_block(terms: FormulaNode) -> tuple[FormulaNode, tuple[FormulaNode, ...]]:
    """Split the instrument block `[x ~ z]` from the sum `terms`.

    Return the sum with the block replaced by the intercept `1`, and the pair of nodes (x, z). Raise
    `PartialOutError` unless the block is added at the top level of `terms`.
    """
    if terms.kind != "sum":
        terms = FormulaNode("sum", "+", (terms,), label=terms.label)
    for index, (sign, child) in enumerate(zip(terms.value, terms.children, strict=True)):
        if child.kind == "~" and sign == "+":
            children = (
                *terms.children[:index],
                FormulaNode("number", "1"),
                *terms.children[index + 1 :],
            )
            return replace(terms, children=children), child.children
    raise PartialOutError(
        "The instrument block must be added to the controls with +, before any |, as in "
        "y ~ controls + [x ~ z] | effects.",
        code="misplaced_instrument_block",
    )


def parse_condition(text: str) -> FormulaNode:
    """Return the syntax tree of the row condition `text`, such as "year > 2003".

    The syntax is that of an expression inside `I()`. Raise `PartialOutError` on a syntax error.
    """
    parser = _FormulaParser(text, "condition")
    condition = parser.parse_expression(0)
    parser.expect_token("")
    return replace(condition, label=text.strip())


class _Token(NamedTuple):
    """A lexical token, with its character offsets in the formula text."""

    kind: str
    text: str
    start: int
    end: int


class _FormulaParser:
    """A precedence-climbing parser that tokenizes a formula or a condition and builds its tree.

    A chain of + and - becomes one "sum" node, so that a long formula does not give a deep tree.
    """

    def __init__(self, text: str, input_kind: str) -> None:
        if len(text) > MAX_FORMULA_LENGTH:
            raise PartialOutError(
                f"The {input_kind} has {len(text):,} characters, and the limit is "
                f"{MAX_FORMULA_LENGTH:,}. Name the columns with y=, x= and controls= instead.",
                code="formula_too_long",
            )
        self.text, self.input_kind = text, input_kind
        self.tokens = [
            _Token(kind := match.lastgroup or "", match[kind], *match.span(kind))
            for match in _TOKEN_PATTERN.finditer(text.rstrip())
        ]
        self.tokens += [_Token("end", "", len(text), len(text))] * 2
        self.token_index = self.nesting_depth = self.instrument_block_count = 0
        self.current_token = self.tokens[0]

    def consume_token(self) -> _Token:
        """Return the current token and advance to the next one."""
        token = self.current_token
        self.token_index += 1
        self.current_token = self.tokens[self.token_index]
        return token

    def accept_token(self, token_text: str) -> bool:
        """Consume the current token if its text is `token_text`, and return whether it matched."""
        return self.current_token.text == token_text and bool(self.consume_token())

    def expect_token(self, token_text: str) -> None:
        """Consume the token `token_text`, or raise a syntax error. "" denotes the end of input."""
        if self.accept_token(token_text):
            return
        if self.current_token.kind == "end":
            self.raise_syntax_error(f"a {token_text} is missing")
        if hint := _UNSUPPORTED_SYNTAX_HINTS.get(self.current_token.text):
            self.raise_syntax_error(hint)
        if self.current_token.text == "~":
            self.raise_syntax_error(
                "instruments go in square brackets or after a bar, as in y ~ controls + [x ~ z] "
                "or y ~ controls | x ~ z"
            )
        if self.input_kind == "condition":
            self.raise_syntax_error(
                f"{self.current_token.text!r} was not expected here. Put text in quotes, and a "
                "name that has spaces or symbols in backticks"
            )
        self.raise_syntax_error(
            f"{self.current_token.text!r} was not expected here. Join terms with +, and put a "
            "name that has spaces or symbols in backticks, as in `net pay ($)`"
        )

    def raise_syntax_error(self, reason: str) -> NoReturn:
        """Raise an error with `reason`, and an excerpt with a caret at the current token."""
        start = max(self.current_token.start - 50, 0)
        excerpt = re.sub(r"[\s\x00-\x1f\x7f-\x9f]", " ", self.text[start : start + 76])
        marker = " " * (self.current_token.start - start) + "^"
        raise PartialOutError(
            f"Cannot read the {self.input_kind}: {reason}.\n  {excerpt}\n  {marker}",
            code="formula_syntax",
        )

    def increment_depth(self) -> None:
        """Increment the nesting depth, and raise if it exceeds `MAX_NESTING_DEPTH`."""
        self.nesting_depth += 1
        if self.nesting_depth > MAX_NESTING_DEPTH:
            self.raise_syntax_error(
                f"it is nested more than {MAX_NESTING_DEPTH} deep. Compute the column beforehand"
            )

    def get_text_since(self, start: int) -> str:
        """Return the source text from offset `start` to the end of the last consumed token."""
        return self.text[start : self.tokens[self.token_index - 1].end]

    def parse_expression(self, min_precedence: int) -> FormulaNode:
        """Parse an expression whose operators have a precedence above `min_precedence`."""
        initial_depth, start = self.nesting_depth, self.current_token.start
        self.increment_depth()
        node = self.parse_operand()
        while (precedence := _OPERATOR_PRECEDENCE.get(self.current_token.text, 0)) > min_precedence:
            if precedence == _OPERATOR_PRECEDENCE["+"]:
                signs, operands = "+", [node]
                while self.current_token.text in ("+", "-"):
                    signs += self.consume_token().text
                    operands.append(self.parse_expression(precedence))
                node = FormulaNode("sum", signs, tuple(operands), label=self.get_text_since(start))
            elif self.current_token.text in _MEMBERSHIP_OPERATORS:
                self.increment_depth()
                node = replace(self.parse_membership(node), label=self.get_text_since(start))
            else:
                self.increment_depth()
                operator = self.consume_token().text.replace("**", "^")
                right_operand = self.parse_expression(
                    precedence - 1 if operator == "^" else precedence
                )
                node = FormulaNode(
                    operator, children=(node, right_operand), label=self.get_text_since(start)
                )
                if (
                    operator in COMPARISON_OPERATORS
                    and self.current_token.text in COMPARISON_OPERATORS
                ):
                    self.raise_syntax_error(
                        "comparisons cannot be chained. Write I((0 < z) & (z < 1))"
                    )
        self.nesting_depth = initial_depth
        return node

    def parse_membership(self, variable: FormulaNode) -> FormulaNode:
        """Parse `in [a, b]` or `not in [a, b]` as the equivalent comparisons of `variable`."""
        comparison, conjunction = ("!=", "&") if self.accept_token("not") else ("==", "|")
        has_operator = self.accept_token("in") or self.accept_token("%in%")
        self.accept_token("c")
        if not has_operator or self.current_token.text not in ("(", "["):
            self.raise_syntax_error(
                'a list of values is written g in ["a", "b"], and a name that has spaces goes in '
                "backticks"
            )
        values, keywords = self.parse_arguments(_CLOSING_BRACKETS[self.consume_token().text])
        if keywords:
            self.raise_syntax_error("a list of values takes no keywords")
        nodes = [
            FormulaNode(
                comparison,
                children=(variable, value),
                label=f"{variable.label} {comparison} {value.label}",
            )
            for value in values
        ]
        while len(nodes) > 1:  # A balanced tree keeps the recursion shallow for a long list.
            nodes = [
                FormulaNode(conjunction, children=pair) if len(pair) == 2 else pair[0]
                for pair in batched(nodes, 2, strict=False)
            ]
        return nodes[0]

    def parse_operand(self) -> FormulaNode:
        """Parse a unary operator and its operand, or an atom with an optional `[slopes]` index."""
        start = self.current_token.start
        next_token = self.tokens[self.token_index + 1]
        if self.current_token.text == "!" or (
            self.current_token.text == "not"
            and (next_token.kind in ("name", "quoted") or next_token.text == "(")
        ):
            self.consume_token()
            operands = self.parse_expression(_OPERATOR_PRECEDENCE["&"]), _ZERO_NODE
            return FormulaNode("==", children=operands, label=self.get_text_since(start))
        if self.current_token.text in ("+", "-"):
            sign = self.consume_token().text
            return FormulaNode(
                "sum",
                sign,
                (self.parse_expression(_UNARY_PRECEDENCE),),
                label=self.get_text_since(start),
            )
        node = self.parse_atom()
        if self.accept_token("["):
            slopes, _ = self.parse_arguments("]")
            return FormulaNode("index", children=(node, *slopes), label=self.get_text_since(start))
        return node

    def parse_atom(self) -> FormulaNode:
        """Parse a name, a literal, a function call or a bracketed expression."""
        kind, text, start, _ = self.current_token
        if text in ("`", '"', "'"):
            self.raise_syntax_error(f"this {text} is never closed")
        if kind == "end" or (kind == "sign" and text not in _CLOSING_BRACKETS):
            is_negation = text == "~" and self.peek_next_text() == "("
            self.raise_syntax_error(
                "to negate a condition, write !" if is_negation else "a column name is missing here"
            )
        if text == ".":
            self.raise_syntax_error("'.' for all other columns is not supported. List them")
        self.consume_token()
        if kind == "name" and self.accept_token("("):
            if text == "row_number":
                self.expect_token(")")
                return FormulaNode("call", text, label=self.get_text_since(start))
            arguments, keywords = self.parse_arguments(")")
            function_name = text.removeprefix("np.")
            function_name = _FUNCTION_ALIASES.get(function_name, function_name)
            if function_name in DATE_PART_FUNCTIONS + LABEL_FUNCTIONS:
                if keywords or [argument.kind for argument in arguments] != ["name"]:
                    self.raise_syntax_error(f"{text}() takes exactly one column name")
                # The source derives a column with this name, so the call is valid wherever a column
                # is.
                return FormulaNode(
                    "name",
                    f"{function_name}({arguments[0].value})",
                    label=self.get_text_since(start),
                )
            if function_name == "Q" and len(arguments) == 1 and arguments[0].kind == "text":
                return make_column_node(arguments[0].value)
            return FormulaNode(
                "call", function_name, arguments, keywords, self.get_text_since(start)
            )
        if text in _NAMED_CONSTANTS:
            return FormulaNode("number", str(_NAMED_CONSTANTS[text]), label=text)
        if kind in ("name", "quoted"):
            return make_column_node(text.strip("`"))
        if kind in ("number", "text"):
            return FormulaNode(kind, text if kind == "number" else text[1:-1], label=text)
        if text == "[":
            return self.parse_brackets(start)
        inner_node = self.parse_expression(0)
        self.expect_token(_CLOSING_BRACKETS[text])
        return (
            inner_node
            if text == "("
            else FormulaNode("call", "I", (inner_node,), label=self.get_text_since(start))
        )

    def parse_brackets(self, start: int) -> FormulaNode:
        """Parse the list `[a, b]` or the instrument block `[x ~ z]` that opens at `start`."""
        kind, children = "list", [self.parse_expression(0)]
        if self.input_kind == "formula" and self.accept_token("~"):
            kind = "~"
            children.append(self.parse_expression(0))
            self.instrument_block_count += 1
        while kind == "list" and self.accept_token(","):
            children.append(self.parse_expression(0))
        self.expect_token("]")
        return FormulaNode(kind, children=tuple(children), label=self.get_text_since(start))

    def parse_arguments(
        self, closing_bracket: str
    ) -> tuple[tuple[FormulaNode, ...], tuple[tuple[str, FormulaNode], ...]]:
        """Parse the arguments up to `closing_bracket`. Return the positional and keyword ones."""
        arguments, keywords = [], []
        while True:
            if (
                closing_bracket == ")"
                and self.current_token.kind == "name"
                and self.peek_next_text() == "="
            ):
                keyword = self.consume_token().text
                self.consume_token()
                keywords.append((keyword, self.parse_expression(0)))
            else:
                arguments.append(self.parse_expression(0))
            if not self.accept_token(","):
                self.expect_token(closing_bracket)
                return tuple(arguments), tuple(keywords)

    def peek_next_text(self) -> str:
        """Return the text of the token after the current one, without consuming a token."""
        return self.tokens[self.token_index + 1].text
