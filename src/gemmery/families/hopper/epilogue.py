"""The part of `config.cuh` that `epilogues/formula.cuh` needs: the formula, and how to read its operands."""

from gemmery.families.cuda import printing
from gemmery.families.hopper.kernels import in_whole_vectors
from gemmery.families.hopper.tiling import ROW_BYTES
from gemmery.values.formula import Formula
from gemmery.values.problem import Problem

_DIRECT, _IN_REGISTERS = -1, -2  # the values of `Access::preloaded_at` that are no offset
_STAGING_BYTES = 16 * ROW_BYTES  # of one warp
_LEAST_DEFERRED_DEPTH = 512  # a shallower tile spends all its stages on its predecessor's stores


def _has_rows(problem: Problem, role: str) -> bool:
    """By role where possible, so that a single row needs no kernel of its own."""
    return role in ("scale_a", "c", "residual") or bool(problem.operands[role].row_stride)


def reads_neighbours(problem: Problem) -> bool:
    """Whether it may load several columns at once. Those of a transposed output are tokens, of any number."""
    return problem.out.col_stride == 1


def _vector_bytes(problem: Problem, role: str) -> int:
    """Of a warp's part of a row or a column that can wait in its staging buffer, and 0 for other operands."""
    x = problem.operands[role]
    if _has_rows(problem, role):
        contiguous = x.element_bytes == 2 and x.row_stride == 1 and x.transposed().rows_aligned_to(16)
        copyable = contiguous or (x.dtype == "float32" and x.row_stride)
        return 16 * x.element_bytes if copyable and not x.col_stride else 0
    # Tiles start at multiples of 8 elements, and have at most 256.
    whole = x.element_bytes > 1 and reads_neighbours(problem) and in_whole_vectors(problem, role, x.dtype)
    return 256 * x.element_bytes if whole else 0


def vectors_bytes(problem: Problem) -> int:
    """Room enough for the vectors that a warp preloads."""
    wanted = (_vector_bytes(problem, role) for role in problem.formula.operands if role in problem.operands)
    return min(sum(wanted), _STAGING_BYTES)


def preloaded(problem: Problem, defers_stores: bool) -> dict[str, int]:
    """The operands that can be loaded during the main loop, and where each then waits."""
    places, used_bytes = dict[str, int](), 0
    shallow = defers_stores and problem.k < _LEAST_DEFERRED_DEPTH
    if shallow or problem.out.element_bytes != 2 or len(problem.by_output) > 1:
        return places
    for role in problem.formula.operands:
        if size_bytes := _vector_bytes(problem, role):
            if used_bytes + size_bytes <= _STAGING_BYTES:
                places[role], used_bytes = used_bytes, used_bytes + size_bytes
        elif defers_stores and _has_rows(problem, role) and _IN_REGISTERS not in places.values():
            places |= {role: _IN_REGISTERS} if in_whole_vectors(problem, role, problem.out.dtype) else {}
    return places


def _operand(problem: Problem, role: str, place: int) -> tuple[int, str, str]:
    """An operand's index among the tensors, its dtype, and an `Access` that suits every output's."""
    found = {role + suffix: part for suffix, part in problem.by_output.items() if role in part.operands}
    operands = [(part.operands[role], part.n) for part in found.values()]
    has_rows = any(_has_rows(part, role) for part in found.values())
    has_cols = any(x.col_stride for x, _ in operands)
    paired = reads_neighbours(problem) and all(
        x.col_stride == 1 and n % 2 == 0 and x.rows_aligned_to(2 * x.element_bytes) for x, n in operands
    )
    tensor = list(problem.operands).index(next(iter(found)))
    fields = f"{tensor}, {has_rows}, {has_cols}, {paired}, {place}".lower()
    return tensor, operands[0][0].dtype, f"Access{{{fields}}}"


def config(problem: Problem, formula: Formula, places: dict[str, int]) -> str:
    roles = sorted(problem.formula.operands)
    operands = {role: _operand(problem, role, places.get(role, _DIRECT)) for role in roles}
    bias, bias_dtype, _ = operands.get("bias", (-1, "float32", ""))
    visits = (
        f"f.template operator()<{dtype}, {access}>({i});"
        for i, (_, dtype, access) in enumerate(operands.values())
    )
    return (
        printing.function(formula, tuple(sorted(formula.operands)), problem.out.element_bytes)
        + f"template <class F> INLINE void for_each_operand(F f) {{ {' '.join(visits)} }}\n"
        + f"using BiasType = {bias_dtype};\n"
        + printing.constants(
            BIAS=bias,
            PRELOADS=bool(places),
            VECTOR_BYTES=vectors_bytes(problem) if places else 0,
            PRELOADED_TILE=next((operands[role][0] for role in places if places[role] == _IN_REGISTERS), -1),
            FUSED=any(part.fused for part in problem.by_output.values()),
            EXACT_OUTPUT=problem.out.dtype == "int32",
        )
    )
