"""A tool: environment=tools 'environment.tools=[examples/environments/calculator.py:calculate]'"""

import operator
import re
from fractions import Fraction

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBER = r"\s*(-?\d{1,50}(?:\.\d{1,50})?)\s*"


def calculate(expression: str) -> str:
    """Does one exact operation.

    Args:
        expression: Such as 12 * 34.
    """
    if not (parts := re.fullmatch(rf"{NUMBER}([-+*/]){NUMBER}", expression)):
        raise ValueError("give two numbers with one of + - * / between them")
    return str(OPERATIONS[parts[2]](Fraction(parts[1]), Fraction(parts[3])))
