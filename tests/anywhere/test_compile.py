"""The kernels compile without a GPU, and the host describes their arguments as they declare them."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch
from helpers import H100, python
from hypothesis import given
from hypothesis import strategies as st

from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.families import hopper
from gemmery.families.cuda.structs import Struct, divisor, struct
from gemmery.families.hopper import packing, source
from gemmery.families.hopper.arguments import arguments, arguments_type, array_lengths
from gemmery.families.hopper.variants import VARIANTS
from gemmery.ops.fused.operation import settings_for
from gemmery.ops.operation import Operation
from gemmery.ops.options import Options
from gemmery.ops.product import OPERATIONS, Product
from gemmery.ops.training import activation_gradient
from gemmery.runtime import nvrtc
from gemmery.values.expression import PRIMITIVES, Expr, apply
from gemmery.values.formula import ACC, Formula
from gemmery.values.gram import Gram

pytestmark = pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")


def assert_compiles_cleanly(kernel):
    _, log = nvrtc.run(
        kernel.main, kernel.files, (*nvrtc.flags(source.ARCH), "--ptxas-options=-v", "--no-cache")
    )
    # A fused epilogue may keep a few values on the stack, outside the inner loop.
    allowed_bytes = 16 if "FUSED = true" in kernel.config else 0
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= allowed_bytes, log
    assert not re.search("warning|serialized|ignored", log), log


def kernel_of(problem, gpu, config):
    return source.gemm(*hopper.as_launched(problem, gpu, config))


def kernels_of(line):
    problem = Case.parse(line).problem
    return list(
        dict.fromkeys(
            source.gemm(*hopper.as_launched(problem, H100, config)) for config in hopper.space(problem, H100)
        )
    )


@pytest.mark.parametrize("index", range(10))
def test_each_kernel_of_a_layout(index):
    kernels = kernels_of("matmul bf16 nt 256x4000x8192")
    assert len(kernels) == 10
    assert_compiles_cleanly(kernels[index])


@pytest.mark.parametrize(
    "line",
    [
        *(f"matmul fp16 {layout}" for layout in ("nn", "tn", "tt")),
        *(f"matmul {name} nt" for name in ("int8", "tf32", "bf16x6", "fp16x3", "fp64")),
        *(f"{op} bf16 nt" for op in ("gemm", "linear", "gated_linear", "multi_linear")),
        "scaled e5m2 nt",
    ],
)
def test_layouts_dtypes_and_epilogues(line):
    kernels = kernels_of(f"{line} 384x4096x8192")
    for kernel in {kernels[len(kernels) // 2], kernels[-1]}:
        assert_compiles_cleanly(kernel)


@pytest.mark.parametrize("name", ["int8", "bf16", "tf32", "fp64", "bf16x6", "fp16x3"])
def test_packing(name):
    assert_compiles_cleanly(packing.kernel_source(Case.parse(f"matmul {name} nt 255").problem))


@pytest.mark.parametrize("tile", [(2, 256, 1), (3, 192, 2)])
def test_a_triangle(tile):
    problem = Gram.like(Case.parse("matmul bf16 nt 2048x2048x4096").problem)
    names = "warpgroups", "width", "cluster_k"
    config = next(x for x in hopper.space(problem, H100) if tuple(map(x.get, names)) == tile)
    assert_compiles_cleanly(kernel_of(problem, H100, config))


@pytest.mark.parametrize(
    ("kind", "layout", "epilogue", "out_dtype"),
    [
        ("loss_numerators", "nt", (), None),
        ("loss_input_gradient", "nn", ("row_scales",), "float32"),
        ("loss_head_gradient", "tn", ("c",), "float32"),
    ],
)
def test_the_gemms_of_a_sorted_loss(kind, layout, epilogue, out_dtype):
    product = Product("bfloat16", 1, 4096, 4096, 4096, layout, epilogue, kind, out_dtype=out_dtype)
    problem = Case.of(product).problem
    assert_compiles_cleanly(kernel_of(problem, H100, planner.own_plan(problem, H100).config))


@pytest.mark.parametrize(
    ("kind", "epilogue"),
    [
        ("fused", ("bias", "gelu")),
        ("fused_dual", ("silu",)),
        ("concat", ()),
    ],
)
def test_the_products_of_training(kind, epilogue):
    call = OPERATIONS[kind].example(Product("bfloat16", 1, 4096, 4096, 1024, "nt", epilogue))
    problem = call.describe(Options("own")).problem
    assert_compiles_cleanly(kernel_of(problem, H100, hopper.space(problem, H100)[0]))


def formula_kernel(formula, config):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    call = Operation.of(settings_for(formula), (x, x.T, None, *[x] * len(formula.operands)))
    problem = call.describe(Options("own")).problem
    return kernel_of(problem, H100, hopper.space(problem, H100)[config])


@pytest.mark.parametrize("tile", [(2, 256), (3, 128), (1, 128)])
def test_block_scales(tile):
    problem = Case.parse("block_scaled fp8 nt 4096x4096x1024").problem
    config = next(x for x in hopper.space(problem, H100) if (x["warpgroups"], x["width"]) == tile)
    assert_compiles_cleanly(kernel_of(problem, H100, config))


@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_a_formula_after_little_k(out_dtype):
    product = Product("bfloat16", 1, 4096, 4096, 64, "nt", ("bias", "gelu"), out_dtype=out_dtype)
    problem = Case.of(product).problem
    kernel = kernel_of(problem, H100, next(x for x in hopper.space(problem, H100) if x["width"] == 192))
    assert "MOSTLY_FORMULA = true" in kernel.config
    assert_compiles_cleanly(kernel)


def test_a_gate_that_writes_float8():
    product = Product("float8_e4m3fn", 1, 4096, 4096, 1024, "nt", ("block_scales", "silu"))
    problem = OPERATIONS["float8_gate"].example(product).describe(Options("own")).problem
    assert_compiles_cleanly(kernel_of(problem, H100, planner.own_plan(problem, H100).config))


def test_a_gates_gradient():
    kernel = formula_kernel(activation_gradient("silu", gated=True), 0)
    assert "staged_operands" in kernel.config
    assert_compiles_cleanly(kernel)


def test_every_primitive_that_has_cuda():
    y = ACC
    for name, primitive in PRIMITIVES.items():
        if primitive.cuda and name != "rounded":
            y = apply(name, *(y, Expr("x0"), 1e300)[: len(set(re.findall(r"{\d}", primitive.cuda)))]) + y
    assert formula_kernel(Formula.of(y), 0).cubin().startswith(b"\x7fELF")


def test_a_compilation_error_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match="nonesuch"):
        nvrtc.cubin("main.cu", {"main.cu": "nonesuch x;"}, source.ARCH)


def layout_checks(kind):
    """A `static_assert` for the struct's size and each field's place and size, in nested structs too."""
    name = kind.__name__
    yield f"static_assert(sizeof({name}) == {kind.size_bytes});"
    for field, field_type in kind._fields_:
        place = getattr(kind, field)
        yield f"static_assert((u64)__INTADDR__(&(({name}*)0)->{field}) == {place.offset});"
        yield f"static_assert(sizeof({name}::{field}) == {place.size});"
        while issubclass(field_type, ctypes.Array):
            field_type = field_type._type_
        if issubclass(field_type, Struct):
            yield from layout_checks(field_type)


def compile_layout_checks(kernel, header, kinds):
    checks = "\n".join(check for kind in kinds for check in layout_checks(kind))
    files = kernel.files | {"checks.cu": f'#include "{header}"\n{checks}'}
    nvrtc.run("checks.cu", files, nvrtc.flags(source.ARCH))


@pytest.mark.parametrize(
    ("header", "name", "folder"),
    [
        ("raster.cuh", "Raster", "hopper"),
        ("schedulers/concat.cuh", "ConcatParams", "hopper"),
        ("schedulers/triangle.cuh", "Triangle", "hopper"),
        ("schedulers/multi.cuh", "MultiParams", "hopper"),
        ("schedulers/device_m.cuh", "DeviceMParams", "hopper/loss"),
        ("schedulers/grouped_k.cuh", "GroupedKParams", "hopper/grouped"),
        ("schedulers/grouped_rows.cuh", "GroupedRowParams", "hopper/grouped"),
    ],
)
def test_the_host_lays_out_gemm_arguments_as_the_compiler_does(header, name, folder):
    problem = Case.parse("multi_linear bf16 nt 16x6144x4096").problem
    kernel = kernel_of(problem, H100, hopper.space(problem, H100)[0])
    config = kernel.config + "constexpr int COUNTS = 3, WIDTH_STEP = 16, RASTER_PIECES = 8;"
    kinds = arguments_type(problem), struct(name, folder, **array_lengths(problem))
    compile_layout_checks(source.Source(kernel.main, config, folder), header, kinds)


def test_the_host_lays_out_other_arguments_as_the_compiler_does():
    problem = Case.parse("int4 bf16 nt 1x4096x4096").problem
    (step,) = planner.own_plan(problem, H100).launches(problem, H100)
    compile_layout_checks(step.source, "plan.cuh", [struct("Arguments", "hopper/quantized")])
    ampere = planner.own_plan(problem, H100, "ampere").launches(problem, H100)[0].source
    compile_layout_checks(
        ampere, "plan.cuh", [struct("Arguments", "ampere", PARTS=1, WEIGHTS=1, RESULTS=1, OPERANDS=0)]
    )
    kernel = packing.kernel_source(Case.parse("matmul bf16 nt 255").problem)
    compile_layout_checks(kernel, "pack.cu", [struct("PackArguments", "hopper")])
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_layout_checks(
            step.source, "plan.cuh", [type("Strides", (Struct,), {"size_bytes": 8, "_fields_": []})]
        )


def test_an_argument_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError, match="rows"):
        struct("PackArguments", "hopper")(jobs=[{"rows": 2**31}])
    with pytest.raises(IndexError):
        struct("Prefetch", "hopper")(pieces=[1] * 4)


@pytest.mark.parametrize(
    "line",
    [
        f"bf16 nt 1x1x{2**29 - 1}",
        f"bf16 tt {2**30 - 1}x1x2",  # a packed row of 2^31 bytes
        f"fp64 nt 2x2x{2**29 - 1}",
        f"bf16x6 nt 2x2x{2**29 - 1}",
        f"fp16x3 nt {2**28}x8x8",
        f"int8 nt 8x{2**30 - 1}x16",
        f"bf16 nt {2**28}x8x8x8",
        f"bf16 nt {2**19}x{2**19}x64",
    ],
)
def test_the_largest_accepted_problems_fit_the_kernels_indices(line):
    problem = Case.parse(f"matmul {line}").problem
    assert hopper.accepts(problem, H100)
    for config in list(hopper.space(problem, H100))[::7]:
        launched, tiling = hopper.as_launched(problem, H100, config)
        arguments(launched, H100, tiling)
        packing.steps(launched, {x.role: x.role for x in packing.packed(launched)})
        assert VARIANTS[type(launched)].scheduler.params(launched, tiling).tiles + 2 * H100.sms < 2**31
        assert (tiling.cols * tiling.tile_n * tiling.cluster[1]) < 2**31
        assert (tiling.rows * tiling.tile_m * tiling.cluster[0]) < 2**31


@pytest.mark.parametrize("shape", [f"1x1x{2**29}", f"{2**30}x8x8", f"{2**20}x{2**20}x8", f"{2**29}x8x8x8"])
def test_larger_problems_are_refused(shape):
    assert not hopper.accepts(Case.parse(f"matmul bf16 nt {shape}").problem, H100)


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_division_by_multiplication_is_exact(number, value):
    x = struct("Divisor", "hopper")(**divisor(value))
    assert ((((number * x.multiplier) >> 32) + number) % 2**32) >> x.shift == number // value


def test_no_operand_is_packed_that_tma_can_read():
    problem = Case.parse("matmul bf16 nt 4096x50257x768").problem
    assert hopper.packed_bytes(problem) == 0
    shifted = replace(problem, a=problem.a._replace(alignment_bytes=2))
    assert hopper.packed_bytes(shifted) == problem.size_bytes("a")


TRITON = """
import sys
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.inspection import parse_target

gpu = parse_target(sys.argv[1])
for line in sys.argv[2:]:
    problem = Case.parse(line).problem
    plan = planner.own_plan(problem, gpu, only="elementwise" if "axpy" in line else "portable")
    binaries = plan.compile(problem, gpu)
    assert binaries and all(binary.code.startswith(b"\\x7fELF") for binary in binaries), line
"""


@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100"])
def test_the_triton_kernels(arch, tmp_path):
    """In a process of its own, since this one may be interpreting. One that would not fit raises.

    test_targets.py has the default plans, which on sm_90 are not these kernels.
    """
    names = ("fp16x3", "tf32", "fp64", *(("bf16", "fp32", "int8") if arch == "sm_90" else ()))
    lines = [f"matmul {name} nn 4096" for name in names]
    lines += [
        "scaled e5m2 nt 4096",
        "gated_linear fp16 nt 8x64x65536",
        "gesummv fp32 tn 4096",
        "axpy bf16 nn 4096",
    ]
    # A user's wish to keep only binaries must not cost the assembly that gemmery reads.
    done = python("-c", TRITON, arch, *lines, XDG_CACHE_HOME=tmp_path, TRITON_STORE_BINARY_ONLY=1)
    assert done.returncode == 0, done.stderr


SORTED_LOSS = """
from gemmery.bench.inspection import parse_target
from gemmery.families.softmax import sorting
from gemmery.runtime import triton_compiler

gpu = parse_target("sm_90")
for call in (
    sorting.sort_tokens(gpu, 5000, 2560, 50257),
    sorting.gather_rows(gpu, 2560, 0, 50257, 768),
    sorting.normalize_rows(gpu, 2560, 50257, 50304, 768, True, True, True, True),
    sorting.sum_losses(gpu, 50257, True),
    sorting.unsort_rows(gpu, 5000, 768),
):
    print(triton_compiler.binary(call, gpu).name)
"""


def test_the_triton_kernels_of_a_sorted_loss():
    done = python("-c", SORTED_LOSS)
    assert done.stdout.split() == [
        "sort_tokens",
        "gather_rows",
        "normalize_rows",
        "sum_losses",
        "unsort_rows",
    ], done.stderr


LORA = """
import sys
from gemmery.bench.inspection import parse_target
from gemmery.families.lora import Adapter
from gemmery.runtime import triton_compiler
from gemmery.values.operand import Operand

gpu, operands = parse_target(sys.argv[1]), (Operand(x, 0, 0, 1) for x in ("bfloat16", "float32", "uint8"))
adapter = Adapter(gpu, 4096, 1024, int(sys.argv[2]), *operands)
for step in (adapter.forward()[0], *adapter.backward(True, True)[1:]):
    print(triton_compiler.binary(step.call, gpu).name)
"""


@pytest.mark.parametrize(("arch", "rank"), [("sm_86", 256), ("gfx942", 64)])
def test_the_kernels_of_an_adapter_fit(arch, rank):
    done = python("-c", LORA, arch, rank)
    assert done.stdout.split() == ["project_down", "project_up", "weight_gradients"], done.stderr


PLANS_OF_PLANS = """
import sys
from gemmery import planner
from gemmery.bench.cases import Case
from gemmery.bench.inspection import parse_target

problem, gpu = Case.parse(sys.argv[2]).problem, parse_target(sys.argv[1])
print(*(binary.name for binary in planner.own_plan(problem, gpu).compile(problem, gpu)))
"""


@pytest.mark.parametrize(
    ("arch", "line", "kernels"),
    [
        ("sm_90", "matmul complex64 nn 2048", "gemm pack"),
        ("sm_90", "gemm complex128/ozaki tn 2048", "gemm copy copy split split combine"),
    ],
)
def test_complex_and_ozaki_plans(arch, line, kernels):
    done = python("-c", PLANS_OF_PLANS, arch, line)
    assert done.stdout.strip() == kernels, done.stderr
