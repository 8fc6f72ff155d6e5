"""The constants of the Chinese remainder theorem, for moduli whose residues fit in int8."""

import math
from dataclasses import dataclass

from gemmery.values.dtypes import OZAKI_MODULI

# High parts are multiples of this, so that float64 holds the sum of their products with residues exactly.
_GRID = 2**68


@dataclass(frozen=True)
class Basis:
    """A number is the sum of its residues times the weights, modulo the moduli's product."""

    moduli: tuple[int, ...]
    high_weights: tuple[float, ...]
    low_weights: tuple[float, ...]
    high_product: float
    low_product: float
    # Two lines whose squared norms, times `headroom`, are under 2^bits have a sum that the moduli can hold.
    bits: int
    headroom: float


def _parts(number: int) -> tuple[float, float]:
    high = (number + _GRID // 2) // _GRID * _GRID
    return float(high), float(number - high)


def _basis(moduli: tuple[int, ...]) -> Basis:
    product = math.prod(moduli)
    weights = [product // modulus * pow(product // modulus, -1, modulus) for modulus in moduli]
    high, low = zip(*(_parts(x - product * (2 * x > product)) for x in weights), strict=True)
    bits = (product // 2).bit_length()
    # The margin covers the rounding of the norms and of the elements, and keeps sums clear of wrapping.
    headroom = 2**bits / (product // 2) * (1 + 2**-20)
    return Basis(moduli, high, low, *_parts(product), bits, headroom)


BASIS = _basis(OZAKI_MODULI)
