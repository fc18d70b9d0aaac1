"""Norms and radii as users type them. Free of torch, so that mistakes are reported at once."""

import math
from fractions import Fraction

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.norms import NORMS


def parse_norm(norm: str) -> str:
    if norm.lower() not in NORMS:
        raise unknown_name("norm", norm, NORMS)
    return norm.lower()


def parse_number(text: str) -> float:
    """A decimal or a quotient of two, such as 0.5/255."""
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / (float(denominator) if slash else 1)


def parse_eps(value: str | float, norm: str) -> float:
    try:
        eps = parse_number(value) if isinstance(value, str) else float(value)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise UserError(f"Cannot read the radius {value!r}. Write it like 8/255 or 0.031.") from None
    if not 0 <= eps < math.inf:
        raise UserError(f"The radius must be finite and not negative, but is {value}.")
    NORMS[parse_norm(norm)].check_eps(eps)
    return eps


def format_eps(eps: float) -> str:
    """As it would be typed: 0.1, 0.5/255 or 1/7. It is right to 12 digits, so 8/255 is never mistaken for 0.031."""
    decimal = f"{eps:.12g}"
    if float(decimal) == float(f"{eps:.6g}"):
        return decimal
    forms = f"{eps * 255:.6g}/255", str(Fraction(eps).limit_denominator(1024))
    return next((form for form in forms if f"{parse_number(form):.12g}" == decimal), decimal)
