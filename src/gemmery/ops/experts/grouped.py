"""Grouped GEMMs, whose group sizes stay on the device."""

import itertools
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmery.ops import widened
from gemmery.ops.dense import Multiply, laid_out_like
from gemmery.ops.gemm import gemm
from gemmery.ops.operation import Backward, Description, Fallback, Operation, Settings, Shape, Signature
from gemmery.ops.operator import register, run
from gemmery.ops.options import Options
from gemmery.ops.product import Product
from gemmery.runtime import device as devices
from gemmery.values.grouped import STACKED, GroupedGemm
from gemmery.values.problem import Problem

_SETTINGS = Settings("grouped_mm")
_JAGGED = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}  # by the dimensions of a and b
_MOST_NATIVE_GROUPS = 1023


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """a @ b + bias for each of G groups, in the four forms of `torch.nn.functional.grouped_mm`.

    Args:
        a, b: (M, K) @ (G, K, N) gives (M, N), and the groups split M.
            (G, M, K) @ (K, N) gives (M, N), and they split N.
            (M, K) @ (K, N) gives (G, M, N), and they split K.
            (G, M, K) @ (G, K, N) gives (G, M, N), and takes no `offs`.
        offs: each group's end, as int32. A group ends at the largest offset so far, kept within the axis.
            What lies past the last end is zero, in gradients too, and so are an empty group's sums.
            A NaN stays in its group.
        bias: (G, N).
        out_dtype: as in `matmul`.

    Example:
        >>> offs = torch.tensor([3, 8], dtype=torch.int32)  # rows 0 to 2, and 3 to 7
        >>> y = gemmery.grouped_mm(torch.randn(8, 32), torch.randn(2, 32, 16), offs=offs)
    """
    if not (offs is None and isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim == 3):
        return run(_SETTINGS if out_dtype is None else Settings("grouped_mm", out_dtype), (a, b, offs, bias))
    if a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        shapes = f"a {tuple(a.shape)} and b {tuple(b.shape)}"
        raise ValueError(f"gemmery.grouped_mm: {shapes} cannot be multiplied")
    if isinstance(bias, Tensor):
        if bias.shape != (shape := (b.shape[0], b.shape[2])):
            raise ValueError(f"gemmery.grouped_mm: bias {tuple(bias.shape)} must have the shape {shape}")
        bias = bias[:, None]
    return gemm(a, b, bias=bias, out_dtype=out_dtype)


def _ends(offs: Tensor, total: int) -> Tensor:
    return offs.cummax(0).values.clamp(0, total)


def _groups(ends: Tensor, total: int) -> Tensor:
    """The group of each place on the jagged axis. Past the last end it is the number of groups."""
    return torch.searchsorted(ends, torch.arange(total, dtype=ends.dtype, device=ends.device), right=True)


def _one_by_one(jagged: str, multiply: Multiply, *inputs: Any) -> Tensor:
    """It reads the offsets on the host, as PyTorch does where it has no grouped kernel."""
    a, b, offs, bias = inputs
    total = {"m": a.shape[0], "n": b.shape[1], "k": b.shape[0]}[jagged]
    ends = [0, *([total] * len(offs) if offs.is_meta else _ends(offs, total).tolist())]
    spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
    if jagged == "m":
        parts = [multiply(a[span], y) for span, y in zip(spans, b, strict=True)]
    elif jagged == "n":
        parts = [multiply(x, b[:, span]) for span, x in zip(spans, a, strict=True)]
    else:
        parts = [multiply(a[:, span], b[span]) for span in spans]
    if bias is not None:
        parts = [x + (z[span] if jagged == "n" else z) for x, z, span in zip(parts, bias, spans, strict=True)]
    if jagged == "k":
        return torch.stack(parts)
    rest = total - ends[-1]
    if jagged == "m":
        return F.pad(torch.cat(parts), (0, 0, 0, rest))
    return F.pad(torch.cat(parts, 1), (0, rest))


def _in_one_launch(traced: bool, a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's kernel trusts the offsets, and leaves rows past the last unwritten, in gradients too."""
    ends = _ends(offs, b.shape[0] if b.ndim == 2 else a.shape[0])
    if b.ndim == 2:
        return F.grouped_mm(a, b, offs=ends)
    groups = _groups(ends, a.shape[0])
    outside = (groups == b.shape[0])[:, None]
    result = F.grouped_mm(a.masked_fill(outside, 0) if traced else a, b, offs=ends)
    if bias is not None:
        result = result + bias[groups.clamp(max=b.shape[0] - 1)]
    return result.masked_fill(outside, 0)


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, groups: int) -> bool:
    """Whether `F.grouped_mm` is one launch for aligned operands. Else it loops over groups on the host."""
    gpu = devices.gpu_of(device)
    fast = gpu is not None and gpu.arch in ("sm_90", "sm_100", "sm_103")
    return fast and dtype == torch.bfloat16 and groups <= _MOST_NATIVE_GROUPS


@register
class GroupedOperation(Operation):
    PROBLEM = GroupedGemm
    INPUTS, OPERATOR = ("a", "b", "offs", "bias"), "grouped"
    FUNCTIONS: ClassVar = {"grouped_mm": Signature()}
    EPILOGUE = ("bias",)
    BENCHMARKS: ClassVar = {"grouped_mm": lambda p: p._replace(kind=GroupedGemm.op)}

    def allowed_dtypes(self, role: str, first: str) -> tuple[str, ...]:
        return ("int32",) if role == "offs" else super().allowed_dtypes(role, first)

    def check(self) -> None:
        a, b, offs, bias = self.in_order(self.inputs)
        if a.ndim == b.ndim == 3:
            raise self.error(f"{self.show('a', 'b')} both have a matrix for each group, so offs must be None")
        if (a.ndim, b.ndim) not in _JAGGED:
            raise self.error(f"{self.show('a', 'b')} must each have two or three dimensions")
        if a.shape[-1] != b.shape[-2]:
            sizes = f"their inner sizes are {a.shape[-1]} and {b.shape[-2]}"
            raise self.error(f"{self.show('a', 'b')} cannot be multiplied: {sizes}")
        if offs is None:
            raise self.error(f"{self.show('a', 'b')} need offs, which says where each group ends")
        if offs.ndim != 1 or not offs.shape[0]:
            wanted = "a vector, with an end for each of one or more groups"
            raise self.error(f"{self.show('offs')} must be {wanted}")
        self.jagged, self.groups = _JAGGED[a.ndim, b.ndim], offs.shape[0]
        if self.jagged != "k" and self.inputs[STACKED[self.jagged]].shape[0] != self.groups:
            raise self.error(f"{self.show('offs', STACKED[self.jagged])} differ in their number of groups")
        if bias is not None and bias.shape != (self.groups, b.shape[-1]):
            raise self.error(f"{self.show('bias')} must have the shape {(self.groups, b.shape[-1])}")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        shape = self.inputs["a"].shape[-2], self.inputs["b"].shape[-1]
        return ((self.groups, *shape) if self.jagged == "k" else shape,)

    def describe(self, options: Options) -> Description:
        views = {role: x[:, None] if role == "bias" else x for role, x in self.inputs.items()}
        sizes = self.groups, *self.shapes[0][-2:], self.inputs["a"].shape[-1]
        return Description(self.problem(options, sizes, views, jagged=self.jagged))

    def reference(self, alpha: float, beta: float) -> Tensor:
        return _one_by_one(self.jagged, lambda x, y: x.double() @ y.double(), *self.in_order(self.inputs))

    @property
    def _native(self) -> bool:
        """Whether PyTorch's grouped kernel takes it: every row and group must start on 16 bytes."""
        a, b = self.inputs["a"], self.inputs["b"]
        if not (has_grouped_kernel(self.device, a.dtype, self.groups) and self.dtype == a.dtype):
            return False
        if self.jagged == "m":
            laid_out = a.stride(1) == 1
        else:
            laid_out = self.jagged == "k" and a.stride(0) == b.stride(1) == 1 and "bias" not in self.inputs

        def aligned(x: Tensor) -> bool:
            rows = x if x.stride(-1) == 1 else x.mT
            *outer, step = rows.stride()
            starts = (*outer, rows.storage_offset(), rows.shape[-1])
            return step == 1 and min(outer) >= rows.shape[-1] and not any(size % 8 for size in starts)

        empty = 0 in (*a.shape, *b.shape)
        return laid_out and not (empty or b.shape[-1] % 8) and aligned(a) and aligned(b)

    def pytorch(self, options: Options, traced: bool = False) -> Fallback:
        jagged, dtype = self.jagged, self.dtype
        if self._native and not options.batch_invariant:
            bare = None if "bias" in self.inputs else lambda x, *_: F.grouped_mm(x[0], x[1], offs=x[2])
            return Fallback(lambda inputs, *_: _in_one_launch(traced, *inputs), unguarded=bare)
        rounds_early = "bias" in self.inputs or dtype != self.inputs["a"].dtype
        multiply: Multiply = widened.multiply if rounds_early else torch.matmul
        if options.batch_invariant and jagged == "m":
            multiply = lambda a, b: torch.cat([widened.multiply(row.clone(), b) for row in a.split(1)])  # noqa: E731
        return Fallback(lambda inputs, *_: _one_by_one(jagged, multiply, *inputs).to(dtype), direct=False)

    @classmethod
    def saved(cls, settings: Settings, roles: Collection[str], wanted: Collection[str]) -> list[str]:
        return ["a", "b", "offs"]

    @classmethod
    def gradients(cls, backward: Backward) -> dict[str, Tensor]:
        """The gradients of a and b are grouped GEMMs too."""
        settings, inputs, _, grad, wanted = backward
        a, b, offs = inputs["a"], inputs["b"], inputs["offs"]

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            return run(Settings("grouped_mm", precision=settings.precision), (left, right, offs, None))

        # The gradient of a sum is one number with strides of 0, which no fast kernel reads.
        grad, found = grad.contiguous() if 0 in grad.stride() else grad, {}
        if "a" in wanted:
            found["a"] = laid_out_like(a.stride(-1), grad.to(a.dtype).mT, b.mT, multiply)
        if "b" in wanted:
            found["b"] = laid_out_like(b.stride(-1), a, grad.to(a.dtype), multiply)
        if "bias" in wanted and b.ndim == 3:
            ones = grad.new_ones(grad.shape[0], 8)  # 8 makes a row of 16 bytes
            found["bias"] = multiply(ones.mT, grad)[:, 0]
        elif "bias" in wanted and a.ndim == 3:
            groups = _groups(_ends(offs, grad.shape[1]), grad.shape[1])
            found["bias"] = grad.sum(0).where(groups == torch.arange(a.shape[0], device=a.device)[:, None], 0)
        elif "bias" in wanted:
            found["bias"] = grad.sum(1)
        return found

    @classmethod
    def example(cls, product: Product) -> Self:
        """`batch` groups with `m` rows on average. With a transposed A, a weight's gradient, `k` is that."""
        p, one = product, product._replace(batch=1, strides=None)
        if p.layout[0] == "t":
            a, b = one._replace(k=p.batch * p.k).blank_operands()
        else:
            a = one._replace(m=p.batch * p.m).blank_operands()[0]
            b = p._replace(strides=None).blank_operands()[1].expand(p.batch, p.k, p.n)
        out_dtype = getattr(torch, p.result_dtype)
        inputs = {"a": a, "b": b, "offs": a.new_empty(p.batch, dtype=torch.int32)}
        if "bias" in p.epilogue:
            inputs["bias"] = a.new_empty((p.batch, p.n), dtype=out_dtype)
        return cls(Settings(GroupedGemm.op, out_dtype, p.precision), inputs)

    @classmethod
    def of_problem(cls, problem: Problem, tensors: dict[str, Tensor]) -> Self:
        assert isinstance(problem, GroupedGemm)
        whole = {role: x.expand(problem.shape(role)) for role, x in tensors.items()}
        inputs = {role: whole[role] if role == STACKED[problem.jagged] else whole[role][0] for role in "ab"}
        inputs["offs"] = whole["offs"][0, 0]
        if "bias" in whole:
            inputs["bias"] = whole["bias"][:, 0]
        return cls(Settings(problem.op, getattr(torch, problem.out.dtype), problem.precision), inputs)

    @classmethod
    def products(cls, problem: Problem) -> list[Product]:
        assert isinstance(problem, GroupedGemm)
        p = problem.by_rows
        m, n, k = p.mean_sizes
        layout = ("t" if p.jagged == "k" else "n") + ("t" if p.b.row_stride == 1 else "n")
        return [Product.of(p)._replace(m=m, n=n, k=k, layout=layout, strides=None)]

    @classmethod
    def randomize(cls, problem: Problem, role: str, x: Tensor) -> None:
        """The offsets are seeded, and give groups as uneven as a trained router's."""
        if role != "offs":
            return super().randomize(problem, role, x)
        assert isinstance(problem, GroupedGemm)
        popularity = torch.randn(problem.batch, generator=torch.Generator().manual_seed(0)).div(2).softmax(0)
        x.copy_((popularity.double().cumsum(0) / popularity.double().sum() * problem.total).round())
