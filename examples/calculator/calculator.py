"""A tool is a plain function. Its type hints and docstring tell the model how to call it."""

import ast
import operator
from fractions import Fraction

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and brackets.
    """
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(value.numerator if value.denominator == 1 else float(value))


def _value(node: ast.expr) -> Fraction:
    # The model writes the expression, so it must never reach `eval`.
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("use only numbers, + - * / and brackets")
