"""The Inductor pass: puts gemmery's operators in place of the products that it wins, and leaves all else.

What follows a product joins its epilogue, and products that share an input or a sum become one.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gemmery.integration import graphs, rewriting_float8, rewriting_quantized
from gemmery.integration.graphs import aten, value
from gemmery.integration.matching import EPILOGUE_STEPS, SUM_STEPS, Match, Step, product_at
from gemmery.integration.matching_training import Fusion, fusions_at
from gemmery.ops import compiled, dispatch
from gemmery.ops.operation import BY_FUNCTION, Settings
from gemmery.ops.options import current_options
from gemmery.planner import VENDOR, Plan
from gemmery.runtime.inductor_private import real_tensors, size_hint
from gemmery.values.problem import MultiGemm

_MOST_ELEMENTS = 2**56
_LIKE_OUTPUT = (
    "residual",
    "pre",
    "pre2",
)  # inputs that a graph may have in any shape, and a call needs as matrices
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


def _winning_plan(settings: Settings, inputs: dict[str, Node]) -> Plan | None:
    """With dynamic shapes this is for the sizes of the trace. Each call chooses again for its own."""
    blanks: dict[str, Any] = {role: _stand_in(value(x)) for role, x in inputs.items()}
    device = value(inputs["a"]).device
    if any(x is None for x in blanks.values()) or not dispatch.may_run_own(device, current_options()):
        return None
    blanks |= {role: torch.atleast_2d(blanks[role]).flatten(0, -2) for role in _LIKE_OUTPUT if role in blanks}
    try:
        operation = BY_FUNCTION[settings.function](settings, blanks)
    except (TypeError, ValueError):
        return None
    operation.device, operation.aliased = device, graphs.share_memory(inputs["a"], inputs["b"])
    plan = dispatch.choose(operation).plan
    return None if plan.family == VENDOR else plan


def _is_one_kernel(plan: Plan) -> bool:
    return not plan.children


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.added: list[Node] = []
        self._stretch = graphs.stretches(graph)

    def _call(self, target: Any, args: tuple[Any, ...], fake: Any, like: Node) -> Node:
        node = graphs.add_call(like, target, args, fake)
        self._stretch[node] = self._stretch[like]
        return node

    def _operator(
        self, settings: Settings, inputs: dict[str, Node], scalars: tuple[float, float], fake: Any, like: Node
    ) -> Node:
        kind = BY_FUNCTION[settings.function]
        compiled.lower_directly(kind.OPERATOR)
        args = *map(inputs.get, kind.INPUTS), *map(float, scalars), *settings
        self.added.append(self._call(getattr(torch.ops.gemmery, kind.OPERATOR).default, args, fake, like))
        return self.added[-1]

    def _reshaped(self, node: Node, sizes: Any, like: Node) -> Node:
        with value(node).fake_mode:
            fake = value(node).reshape(torch.fx.map_arg(sizes, value))
        return self._call(aten.reshape.default, (node, sizes), fake, like)

    def _erase(self, nodes: tuple[Node, ...]) -> None:
        """And what only they used, such as views, casts and padding."""
        for node in reversed(nodes):
            sources = [x for x in node.all_input_nodes if x not in nodes]
            self.graph.erase_node(node)
            self._erase(tuple(x for x in sources if not x.users and x.target in graphs.DISPOSABLE))

    def _extensions(self, match: Match, steps: list[Step]) -> Iterator[Match]:
        """Longer and longer ones."""
        for step in steps:
            if longer := step(match):
                if len({self._stretch[x] for x in longer.nodes}) > 1:
                    return
                yield (match := longer)

    def _as_matrices(self, inputs: dict[str, Node], product: Node) -> dict[str, Node]:
        sizes = [-1, size_hint(value(product).shape[-1])]
        others = (role for role in _LIKE_OUTPUT if role in inputs and value(inputs[role]).ndim != 2)
        return inputs | {role: self._reshaped(inputs[role], sizes, product) for role in others}

    def _several(self, settings: Settings, inputs: dict[str, Node], likes: list[Node]) -> list[Node]:
        """A call with a result like each of these nodes."""
        with value(likes[0]).fake_mode:
            fakes = [torch.empty_like(value(x)) for x in likes]
        call = self._operator(settings, inputs, (1, 1), fakes, likes[0])
        return [
            self._call(operator.getitem, (call, i), *pair)
            for i, pair in enumerate(zip(fakes, likes, strict=True))
        ]

    @staticmethod
    def _hoist(sources: Iterable[Node], first: Node) -> None:
        """Weights may be viewed or cast only just before their own products."""
        for node in (node for source in sources for node in graphs.path_from_input(source) or ()):
            if node > first:
                first.prepend(node)

    def fuse(self, product: Node, fusion: Fusion) -> bool:
        """Puts an activation, a gate or their derivative into the epilogue of a layer that trains."""
        results = [formula.result for formula in fusion.formulas]
        first = min(fusion.products or results)
        inner = {product, *fusion.products, *(node for x in fusion.formulas for node in x.nodes)}
        late = (x for x in fusion.inputs.values() if x > first and graphs.path_from_input(x) is None)
        unshapely = (x for x in fusion.formulas if value(x.result).ndim != 2 and x.sizes() is None)
        if any(late) or any(unshapely) or len({self._stretch[x] for x in inner}) > 1:
            return False
        if not _winning_plan(fusion.settings, fusion.inputs):
            return False
        self._hoist(fusion.inputs.values(), first)
        with self.graph.inserting_before(first):
            likes = [product] * (len(results) + len(fusion.products))
            nodes = self._several(fusion.settings, self._as_matrices(fusion.inputs, product), likes)
        for formula, node in zip(fusion.formulas, nodes, strict=False):
            with self.graph.inserting_before(formula.result):
                shaped = self._reshaped(node, sizes, formula.result) if (sizes := formula.sizes()) else node
            formula.result.replace_all_uses_with(shaped)
        for old, node in zip(fusion.products, nodes[len(results) :], strict=True):
            old.replace_all_uses_with(node)
        for node in sorted(inner, reverse=True):
            if not (node.users or node._erased):
                self._erase((node,))
        return True

    def replace(self, match: Match) -> None:
        product, result = match.nodes[0], match.result
        with self.graph.inserting_before(result):
            inputs = self._as_matrices(match.inputs, product)
            node = self._operator(match.settings, inputs, (match.alpha, match.beta), value(product), product)
            if views := [x for x in match.nodes if x.target in graphs.RESHAPES]:
                node = self._reshaped(node, views[-1].args[1], result)
        result.replace_all_uses_with(node)
        self._erase(match.nodes)

    def _narrow_copy(self, found: graphs.Widened) -> Node:
        node = found.source
        for step in found.rearrangements:
            target: Any = aten.reshape.default if step.target in graphs.RESHAPES else step.target
            args = node, *step.args[1:]
            with value(node).fake_mode:
                fake = target(*torch.fx.map_arg(args, value), **step.kwargs)
            node = self._call(target, args, fake, step)
            node.kwargs = step.kwargs
        return node

    def narrow(self, match: Match) -> None:
        """Multiplies widened 16-bit operands, such as unfused attention's, as they were. That is exact."""
        a, b = (graphs.widened(match.inputs[role]) for role in "ab")
        k = size_hint(value(match.inputs["a"]).shape[-1])
        if not (a and b and k and k <= _LONGEST_NARROW_K and match.inputs.keys() == {"a", "b"}):
            return
        apart = len({self._stretch[x] for x in (a.source, b.source, match.result)}) > 1
        if apart or value(a.source).dtype != value(b.source).dtype:
            return
        # It beats the float32 product on anyone's kernel, so there is no race to consult.
        if not dispatch.may_run_own(value(a.source).device, current_options()):
            return
        with self.graph.inserting_before(match.result):
            copies = {"a": self._narrow_copy(a), "b": self._narrow_copy(b)}
        alpha = match.alpha * a.scale * b.scale
        settings = match.settings._replace(function="gemm", out_dtype=torch.float32, has_alpha=alpha != 1)
        self.replace(replace(match, settings=settings, inputs=match.inputs | copies, alpha=alpha))

    def merge(self, matches: tuple[Match, ...]) -> bool:
        """Makes layers with one input a single call, if a kernel takes them together."""
        inputs, first = {"a": matches[0].inputs["a"]}, matches[0].result
        for suffix, match in zip(MultiGemm.SUFFIXES, matches, strict=False):
            inputs |= {role + suffix: x for role, x in match.inputs.items() if role != "a"}
        settings = Settings(MultiGemm.op)
        if len(matches) < 2 or (plan := _winning_plan(settings, inputs)) is None or not _is_one_kernel(plan):
            return False
        self._hoist(inputs.values(), first)
        with self.graph.inserting_before(first):
            results = self._several(settings, inputs, [x.result for x in matches])
        for match, result in zip(matches, results, strict=True):
            match.result.replace_all_uses_with(result)
        for match in matches:
            self._erase(match.nodes)
        return True

    def _siblings(self, match: Match) -> Hashable | None:
        weights = [x for role, x in match.inputs.items() if role != "a"]
        if not match.is_layer or any(graphs.path_from_input(x) is None for x in weights):
            return None
        return graphs.origin(match.inputs["a"]), self._stretch[match.result]

    def _products(self) -> Iterator[Match]:
        """Each as it is when its turn comes."""
        return filter(None, (product_at(node) for node in list(self.graph.nodes) if not node._erased))

    def run(self) -> None:
        for match in self._products():
            self.narrow(match)
        # A sum, an activation or a residual saves a pass over memory, so it comes first. A bias can wait.
        for steps in (SUM_STEPS, EPILOGUE_STEPS):
            for match in self._products():
                fused = (x for x in reversed([*self._extensions(match, steps)]) if not x.is_layer)
                if winner := next((x for x in fused if _winning_plan(x.settings, x.inputs)), None):
                    self.replace(winner)
        for match in self._products():
            any(self.fuse(match.result, fusion) for fusion in fusions_at(match))
        siblings = defaultdict(list)
        for match in self._products():
            siblings[self._siblings(match)].append(match.result)
        size = len(MultiGemm.SUFFIXES)
        for nodes in (nodes for key, nodes in siblings.items() if key is not None):
            for start in range(0, len(nodes), size):
                self.merge(tuple(filter(None, map(product_at, nodes[start : start + size]))))
        for match in self._products():
            if _winning_plan(match.settings, match.inputs):
                self.replace(match)


def rewrite(graph: Graph) -> list[Node]:
    """Returns the calls of gemmery's operators that it has added."""
    rewriter = _Rewriter(graph)
    with real_tensors():
        rewriter.run()
        rewriting_quantized.rewrite(graph)
        rewriting_float8.rewrite(graph)
    return rewriter.added
