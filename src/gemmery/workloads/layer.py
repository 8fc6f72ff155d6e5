"""What either reader of models finds: one call of one layer."""

from typing import Literal, NamedTuple

from gemmery.ops.product import Product

# Which of them a checkpoint quantizes depends on this. "bare" is a parameter of no linear layer.
Role = Literal["linear", "experts", "router", "head", "bare"]


class Layer(NamedTuple):
    name: str  # for the table, and the same in each block of the model
    path: str  # of its module, as in `model.layers.3.mlp.down_proj`
    role: Role
    product: Product  # in any dtype, and not yet quantized
    stored_path: str = ""  # in a checkpoint, where Transformers renames it
