"""ε and δ for display. Both are upper bounds, so they are never rounded down."""

import math
from decimal import ROUND_CEILING, Context, Decimal


def up_to_figures(bound: float, figures: int) -> float:
    return float(Context(prec=figures, rounding=ROUND_CEILING).create_decimal(str(bound)))


def up_to_decimals(bound: float, decimals: int) -> float:
    return math.ceil(Decimal(str(bound)).scaleb(decimals)) / 10**decimals


def format_epsilon(epsilon: float) -> str:
    return "∞" if math.isinf(epsilon) else f"{up_to_figures(epsilon, 5):g}"


def format_delta(delta: float) -> str:
    return f"{up_to_figures(delta, 3):g}"
