"""The derivative of every operation, in terms of the operations, so that it has one too.

A fused activation's input is computed again and not kept: the forward pass stays one kernel.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from gemmery.front.reference import ACTIVATIONS
from gemmery.front.request import FACTORS, Request, Settings

Run = Callable[..., Tensor]  # takes settings, inputs, out, alpha and beta
SCALES = ("scale_a", "scale_b")


def _through_activation(name: str, grad: Tensor, x: Tensor) -> Tensor:
    if name == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
    if name.startswith("gelu"):
        return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if name == "gelu_tanh" else "none")
    s = torch.sigmoid(x)
    return grad * s * (1 - s) if name == "sigmoid" else grad * s * (1 + x * (1 - s))


def _like(factor: Tensor, x: Tensor, y: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """x.mT @ y, laid out by rows or by columns as `factor` is, which spares autograd a transposing copy."""
    return product(x.mT, y) if factor.stride(-1) == 1 else product(y.mT, x).mT


def needs_values(settings: Settings, roles: Collection[str]) -> list[str]:
    """The inputs that `gradients` must be given."""
    needed = (*FACTORS, *SCALES, *(("c", "bias") if settings.activation else ()))
    return [] if settings.function == "axpy" else [role for role in needed if role in roles]


def gradients(
    settings: Settings,
    inputs: dict[str, Tensor],
    alpha: float,
    beta: float,
    grad: Tensor,
    wanted: Collection[str],
    run: Run,
) -> dict[str, Tensor]:
    """The gradient of at least each wanted input. Autograd sums it to the input's shape, and casts it."""
    if settings.function == "axpy":
        return {"a": grad * alpha if "a" in wanted else grad, "b": grad}
    a, b = inputs["a"], inputs["b"]
    plain = not settings.activation and a.ndim >= b.ndim == 2 and a.dtype == grad.dtype
    if settings.function == "linear" and plain:
        return _of_layer(Settings("matmul", precision=settings.precision), a, b, grad, wanted, run)
    return _of_product(Request(settings, inputs), alpha, beta, grad, wanted, run)


def _of_layer(
    matmul: Settings, x: Tensor, weight: Tensor, grad: Tensor, wanted: Collection[str], run: Run
) -> dict[str, Tensor]:
    """What `_of_product` gives for a model's plain layers, without its host time, which starves the GPU."""
    found = {"bias": grad, "residual": grad}
    if "a" in wanted:
        found["a"] = run(matmul, (grad, weight))
    if "b" in wanted:
        found["b"] = _like(weight, grad.flatten(0, -2), x.flatten(0, -2), lambda *pair: run(matmul, pair))
    return found


def _of_product(
    request: Request, alpha: float, beta: float, grad: Tensor, wanted: Collection[str], run: Run
) -> dict[str, Tensor]:
    x, op, activation = request.oriented, request.signature.op, request.settings.activation
    # From here on everything is a batch of matrices. float8 is too coarse for a gradient.
    dtype = torch.bfloat16 if x["a"].itemsize == 1 else x["a"].dtype
    a, *rights = (request.as_matrix(role, x[role]).to(dtype) for role in FACTORS if role in x)
    rest = {role: request.as_matrices(role, x[role]) for role in (*SCALES, "c", "bias") if role in x}
    wide = torch.promote_types(dtype, torch.float32)

    def product(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return run(Settings("matmul", out_dtype, request.settings.precision), (left, right))

    found = {"residual": grad}
    grad = grad.reshape(request.matrix_shape)
    grads = [grad, grad * beta] if op == "sum" else [grad]  # of each product, before alpha and the scales
    if activation or op == "gated":
        settings = Settings("gemm", wide, request.settings.precision, None, request.settings.has_alpha)
        extras = (*map(x.get, SCALES), rest.get("c"), rest.get("bias"))
        before = run(settings, (a, rights[0], None, *extras), None, alpha, beta)
        grads = [grad.to(wide)]
        if op == "gated":
            grads = [grads[0] * product(a, rights[1], wide), grads[0] * ACTIVATIONS[activation](before)]
        if activation:
            grads[0] = _through_activation(activation, grads[0], before)
    found["bias"] = grads[0].reshape(request.shape)
    if "c" in wanted:
        found["c"] = found["bias"] * beta
    if alpha != 1:
        grads[0] = grads[0] * alpha

    for role, other in (SCALES, SCALES[::-1]):
        if role in wanted:
            terms = grads[0] * product(a, rights[0], wide) * rest.get(other, 1)
            found[role] = terms.sum().reshape(x[role].shape) if x[role].numel() == 1 else terms
    for role in rest.keys() & SCALES:
        grads[0] = grads[0] * rest[role]
    grads = [part.to(dtype) for part in grads]

    if "a" in wanted:
        first, *others = (product(part, right.mT) for part, right in zip(grads, rights, strict=True))
        found["a"] = sum(others, first) if x["a"].ndim > 1 else sum(others, first).squeeze(-2)
    for role, part, right in zip(FACTORS[1:], grads, rights, strict=False):
        if role in wanted:
            # Batches that share this factor are summed inside the product.
            left, part = (a.flatten(0, -2), part.flatten(0, -2)) if right.ndim == 2 else (a, part)
            if x[role].ndim == 1:
                found[role] = product(part.mT, left).squeeze(-2)
            else:
                pair = (part, left) if request.signature.transposes_b else (left, part)
                found[role] = _like(request.inputs[role], *pair, product)
    return found
