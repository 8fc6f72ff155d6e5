"""The Inductor pass: puts gemmery's operators in place of the GEMMs that it wins, and leaves all else.

What follows a GEMM joins its epilogue, and GEMMs that share an input or a sum become one.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gemmery.integration.inductor import calls, float8, graphs, writing
from gemmery.integration.inductor.graphs import aten, value
from gemmery.integration.inductor.products import Product, product_at, with_next_term
from gemmery.integration.inductor.regions import Region, region_after
from gemmery.ops import compiled, dispatch
from gemmery.ops.fused.operation import decided
from gemmery.ops.fused.quantized import GEMM_ROLES
from gemmery.ops.operation import BY_FUNCTION, Settings
from gemmery.ops.options import current_options
from gemmery.ops.quantized.operation import LINEAR
from gemmery.planner import VENDOR, Plan
from gemmery.runtime.inductor_private import real_tensors, size_hint
from gemmery.values.problem import MultiGemm
from gemmery.values.quantized import FusedQuantizedGemm

_MOST_ELEMENTS = 2**56
# The tensor cores' accumulator truncates. Over this few terms that costs no more than float32's own rounding.
_LONGEST_NARROW_K = 128


def _stand_in(x: Tensor) -> Tensor | None:
    """A meta tensor with the sizes of the trace."""
    shape, strides, offset = (
        list(map(size_hint, sizes)) for sizes in (x.shape, x.stride(), [x.storage_offset()])
    )
    if None in (*shape, *strides, *offset):
        return None
    return torch.empty(_MOST_ELEMENTS, dtype=x.dtype, device="meta").as_strided(shape, strides, *offset)  # type: ignore[arg-type]


def _plan(call: Product) -> Plan | None:
    """None if the call is not sound. It is for the trace's sizes, and each call chooses again."""
    blanks: dict[str, Any] = {role: _stand_in(value(x)) for role, x in call.inputs.items()}
    if any(x is None for x in blanks.values()):
        return None
    try:
        operation = BY_FUNCTION[call.settings.function](call.settings, blanks)
    except (TypeError, ValueError):
        return None
    operation.device = value(call.inputs["a"]).device
    operation.aliased = graphs.share_memory(call.inputs["a"], call.inputs["b"])
    return dispatch.choose(operation).plan


def _wins(call: Product, in_one_kernel: bool = False) -> bool:
    if not (call.quantized or dispatch.may_run_own(value(call.inputs["a"]).device, current_options())):
        return False
    if (plan := _plan(call)) is None:
        return False
    if call.settings.function == FusedQuantizedGemm.op:  # a formula must not cost it its kernel
        inputs = {role: x for role, x in call.inputs.items() if role in GEMM_ROLES}
        plain = _plan(replace(call, settings=Settings(LINEAR), inputs=inputs))
        return plain is not None and plan.family == plain.family != VENDOR
    # Quantized weights are gemmery's to multiply in any case.
    return call.quantized or not (plan.family == VENDOR or (in_one_kernel and plan.children))


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.added: list[Node] = []
        self._mutations = graphs.mutation_counts(graph)

    def _add(self, target: Any, args: tuple[Any, ...], fake: Any, like: Node) -> Node:
        node = graphs.add_call(like, target, args, fake)
        self._mutations[node] = self._mutations[like]
        return node

    def _call(self, call: Product, like: Node, shapes: list[Any], dtype: torch.dtype) -> list[Node]:
        """The node of each result."""
        kind, settings = BY_FUNCTION[call.settings.function], decided(call.settings)
        compiled.lower_directly(kind.OPERATOR)
        with value(like).fake_mode:
            fakes = [value(like).new_empty(shape, dtype=dtype) for shape in shapes]
        args = *map(call.inputs.get, kind.INPUTS), *map(float, call.scalars), *settings
        target = getattr(torch.ops.gemmery, kind.OPERATOR).default
        node = self._add(target, args, fakes if kind.SEVERAL else fakes[0], like)
        self.added += [] if call.own else [node]
        if not kind.SEVERAL:
            return [node]
        return [self._add(operator.getitem, (node, i), x, like) for i, x in enumerate(fakes)]

    def _reshaped(self, node: Node, sizes: Any, like: Node) -> Node:
        with value(node).fake_mode:
            fake = value(node).reshape(torch.fx.map_arg(sizes, value))
        return self._add(aten.reshape.default, (node, sizes), fake, like)

    def _movable(self, nodes: Iterable[Node]) -> bool:
        """Whether nothing writes to memory between them."""
        return len({self._mutations[x] for x in nodes}) == 1

    @staticmethod
    def _hoist(sources: Iterable[Node], place: Node) -> bool:
        """Moves the sources before `place`, if those after it are views or casts of the graph's inputs."""
        paths = [graphs.path_from_input(x) for x in sources if not x < place]
        if None in paths:
            return False
        for node in (node for path in paths for node in path or () if node > place):
            place.prepend(node)
        return True

    def replace(self, call: Product) -> None:
        """For a call that stands for a chain of nodes."""
        product, result = call.nodes[0], call.result
        with self.graph.inserting_before(result):
            (node,) = self._call(call, product, [value(product).shape], value(product).dtype)
            if views := [x for x in call.nodes if x.target in graphs.RESHAPES]:
                node = self._reshaped(node, views[-1].args[1], result)
        result.replace_all_uses_with(node)
        graphs.erase(call.nodes)

    def _narrow_copy(self, found: graphs.Widened) -> Node:
        node = found.source
        for step in found.rearrangements:
            target: Any = aten.reshape.default if step.target in graphs.RESHAPES else step.target
            args = node, *step.args[1:]
            with value(node).fake_mode:
                fake = target(*torch.fx.map_arg(args, value), **step.kwargs)
            node = self._add(target, args, fake, step)
            node.kwargs = step.kwargs
        return node

    def narrow(self, product: Product) -> bool:
        """Multiplies widened 16-bit operands, such as unfused attention's, as they were. That is exact."""
        if product.own or product.inputs.keys() != {"a", "b"}:
            return False
        a, b = (graphs.widened(product.inputs[role]) for role in "ab")
        k = size_hint(value(product.inputs["a"]).shape[-1])
        short = k and k <= _LONGEST_NARROW_K
        if not (a and b and short and self._movable((a.source, b.source, product.result))):
            return False
        # It beats the float32 GEMM on anyone's kernel, so the policy has nothing to weigh.
        runs_own = dispatch.may_run_own(value(a.source).device, current_options())
        if value(a.source).dtype != value(b.source).dtype or not runs_own:
            return False
        with self.graph.inserting_before(product.result):
            copies = {"a": self._narrow_copy(a), "b": self._narrow_copy(b)}
        alpha = product.scalars[0] * a.scale * b.scale
        settings = product.settings._replace(function="gemm", out_dtype=torch.float32, has_alpha=alpha != 1)
        self.replace(replace(product, settings=settings, inputs=copies, scalars=(alpha, 1)))
        return True

    def add_up(self, product: Product) -> bool:
        """Makes a sum of GEMMs one call."""
        if (total := with_next_term(product)) is None or not self._movable(total.nodes):
            return False
        if self.add_up(total):
            return True
        if won := _wins(total):
            self.replace(total)
        return won

    def _shaped(
        self, products: list[Product], region: Region
    ) -> tuple[list[Product], dict[str, Node], Node] | None:
        """The GEMMs and operands as one call needs them, and a node with the shape of its results.

        That is the GEMMs' own shape, unless an operand broadcasts along only some of a view's rows.
        """
        like, sizes = products[0].result, dict[str, Any]()
        partial = [x.view for x in region.operands.values() if x.view and not graphs.row_span(x.node, x.view)]
        frame = partial[0] if partial else like
        for name, (node, view) in region.operands.items():
            shape, span = value(node).shape, graphs.row_span(node, view or like)
            if graphs.same_shape(view or like, frame) or len(shape) < 2:
                continue
            if span is None or (span == "all" and partial) or not isinstance(shape[-1], int):
                return None
            sizes[name] = [-1, shape[-1]] if span == "all" else [-1]
        if partial:
            k, own = value(products[0].inputs["a"]).shape[-1], (x for p in products for x in p.inputs.items())
            by_rows = any(role not in ("a", "b") and value(x).ndim > 1 for role, x in own)
            if by_rows or not isinstance(k, int):
                return None
            a = self._reshaped(products[0].inputs["a"], [*cast(list, frame.args[1])[:-1], k], like)
            products = [replace(x, inputs=x.inputs | {"a": a}) for x in products]
        operands = {
            name: self._reshaped(x.node, sizes[name], like) if name in sizes else x.node
            for name, x in region.operands.items()
        }
        return products, operands, frame

    def _fuse(self, products: list[Product], region: Region) -> bool:
        inner = [x for x in region.nodes if x in region.views]
        place = min(max(inner), *(user for x in inner for user in x.users if user not in region.nodes))
        views = {view for view in region.views.values() if view}
        sources = [
            *(x for product in products for x in product.inputs.values()),
            *(x.node for x in region.operands.values()),
            *(size for view in views for size in view.all_input_nodes[1:]),
        ]
        if not (self._movable((place, *(x.result for x in products))) and self._hoist(sources, place)):
            return False
        with self.graph.inserting_before(place):
            if (shaped := self._shaped(products, region)) is None:
                return False
            (first, *_), operands, frame = shaped
            call = next(filter(_wins, calls.candidates(shaped[0], region, operands)), None)
            if call is not None:
                shapes, dtype = [value(frame).shape] * len(region.results), value(region.results[0]).dtype
                results = self._call(call, first.result, shapes, dtype)
                for old, new in zip(region.results, results, strict=True):
                    if not graphs.same_shape(old, new):
                        view = region.views[old]
                        new = self._reshaped(new, view.args[1] if view else [-1, value(old).shape[-1]], old)
                    old.replace_all_uses_with(new)
                for view in sorted(x for x in views if x < place):  # those of results now follow the call
                    place.prepend(view)
        graphs.erase(x for x in (first.inputs["a"], *operands.values()) if x.target in graphs.RESHAPES)
        if call is not None:
            graphs.erase({*region.nodes, *(x for product in products for x in product.nodes)})
        return call is not None

    def fuse(self, product: Product) -> bool:
        """Puts what follows a GEMM into its epilogue, and with it any second GEMM of its input."""
        if not product.takes_epilogue:
            return False
        for other in graphs.read_beside(product.result) if product.kind else ():
            second = product_at(other)
            if second and second.kind == product.kind and graphs.alike(second.result, product.result):
                region = region_after([product, second], self._mutations)
                if region and region.formula.accumulators == 2 and self._fuse([product, second], region):
                    return True
        region = region_after([product], self._mutations)
        return region is not None and self._fuse([product], region)

    def merge(self, layers: list[Product]) -> None:
        """Makes layers with one input a single call, if a kernel takes them together."""
        call, place = layers[0].beside(*layers[1:]), layers[0].nodes[0]
        if len(layers) > 1 and _wins(call, in_one_kernel=True) and self._hoist(call.inputs.values(), place):
            olds = [x.result for x in layers]
            with self.graph.inserting_before(place):
                results = self._call(call, olds[0], [value(x).shape for x in olds], value(olds[0]).dtype)
            for old, new in zip(olds, results, strict=True):
                old.replace_all_uses_with(new)
            graphs.erase(x for layer in layers for x in layer.nodes)

    def _products(self, nodes: Iterable[Node]) -> Iterator[Product]:
        """Each as it is when its turn comes."""
        return filter(None, (product_at(node) for node in nodes if not node._erased))

    def run(self) -> None:
        nodes = list(self.graph.nodes)
        # A sum or an epilogue saves a pass over memory, so it comes before what saves only launches.
        for product in self._products(nodes):
            _ = self.narrow(product) or self.add_up(product) or self.fuse(product)
        siblings = defaultdict[Hashable, list[Node]](list)
        for product in self._products(nodes):
            weights = (x for role, x in product.inputs.items() if role != "a")
            if product.kind and all(graphs.path_from_input(x) is not None for x in weights):
                siblings[product.kind, self._mutations[product.result]].append(product.result)
        size = len(MultiGemm.SUFFIXES)
        for group in siblings.values():
            for start in range(0, len(group), size):
                self.merge([*self._products(group[start : start + size])])
        for product in self._products(nodes):
            if not product.own and _wins(product):
                self.replace(product)


def rewrite(graph: Graph) -> list[Node]:
    """Returns the calls of gemmery's operators that have taken the place of PyTorch's."""
    rewriter = _Rewriter(graph)
    with real_tensors():
        rewriter.run()
        float8.rewrite(graph)
        writing.write_tables(graph)
    return rewriter.added
