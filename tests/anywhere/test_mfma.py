"""The records of AMD's matrix instructions, against Triton's compiler and AMD's own figures."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import python

from gemmery.values import mfma
from gemmery.values.gpu import known_gpus
from gemmery.values.mfma import Place


def named(name):
    return next(x for x in mfma.instructions() if x.name == name)


@pytest.mark.parametrize("x", mfma.instructions(), ids=lambda x: f"{x.arch} {x.name}")
def test_each_element_has_one_place(x):
    for layout in map(x.layout, mfma.OPERANDS):
        elements = list(itertools.product(*map(range, layout.shape)))
        assert sorted(map(layout.element, layout.places())) == elements


# Triton's layouts are linear: each bit of an element's number within its lane, and then each bit of the
# lane's, stands for a row and a column, and these combine by exclusive or.
TRITONS_BASES = """
import json
from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl
from gemmery.values import mfma

context = ir.context()
ir.load_dialects(context)
builder = gluon_ir.GluonOpBuilder(context)
for x in mfma.instructions():
    version = ("gfx908", "gfx90a", "gfx942", "gfx950").index(x.arch) + 1
    c = gl.amd.AMDMFMALayout(version, [x.size, x.size, x.k], False, [1, 1], 64 if "f64" in x.name else 32)
    width = 16 if "f8f6f4" in x.name else x.size * x.k // 64  # of a lane's share of K, what is contiguous
    a, b = (gl.DotOperandLayout(i, c, width) for i in (0, 1))
    for layout, shape in (a, [x.size, x.k]), (b, [x.k, x.size]), (c, [x.size, x.size]):
        linear = builder.to_linear_layout(layout._to_ir(builder), shape)
        print(json.dumps(linear.reg_bases + linear.lane_bases))
"""


def test_each_map_is_the_one_that_tritons_compiler_uses():
    pytest.importorskip("triton")
    done = python("-c", TRITONS_BASES)
    assert done.returncode == 0, done.stderr
    operands = itertools.product(mfma.instructions(), mfma.OPERANDS)
    for (x, operand), line in zip(operands, done.stdout.splitlines(), strict=True):
        layout, theirs = x.layout(operand), np.zeros((1, 2), int)
        for basis in json.loads(line):
            theirs = np.concatenate((theirs, theirs ^ basis))
        assert [list(layout.element(place)) for place in layout.places()] == theirs.tolist(), (x, operand)


@pytest.mark.parametrize(
    ("name", "operand", "element", "place"),
    [  # as AMD's matrix instruction calculator gives them, and for f8f6f4 the ROCm blog's example
        ("v_mfma_i32_16x16x16i8", "A", (5, 14), Place(53, 0, 16)),
        ("v_mfma_f32_16x16x16f16", "B", (7, 2), Place(18, 1, 16)),
        ("v_mfma_f32_16x16x4f32", "A", (9, 3), Place(57, 0)),
        ("v_mfma_f32_32x32x8_f16", "C", (22, 31), Place(63, 10)),
        ("v_mfma_f64_16x16x4_f64", "C", (6, 1), Place(33, 2)),
        ("v_mfma_f32_32x32x64_f8f6f4", "A", (3, 53), Place(35, 5, 8)),
    ],
)
def test_amds_own_examples(name, operand, element, place):
    assert named(name).layout(operand).element(mfma.Place(*place)) == element


@pytest.mark.parametrize("gpu", [x for x in known_gpus().values() if x.lanes == 64], ids=lambda x: x.name)
def test_the_rates_give_the_published_peaks(gpu):
    found = [x for x in mfma.instructions() if x.arch == gpu.arch]
    assert {(x.a[0], x.size) for x in found} >= set(
        itertools.product(("int8", "float16", "bfloat16", "float32"), mfma.SIZES)
    )
    for x in found:
        peak_tflops = gpu.peak_tflops["float8" if "float8" in x.a[0] else x.a[0].removeprefix("b")]
        peak_tflops /= 2 if (x.arch, x.a) == ("gfx908", ("bfloat16",)) else 1
        assert x.flops_per_cycle * gpu.sms * gpu.rated_mhz / 1e6 == pytest.approx(peak_tflops, rel=2e-3)


def test_what_does_not_exist_is_refused():
    x = named("v_mfma_f32_16x16x16f16")
    for place in (Place(64, 0), Place(0, 2), Place(0, 0, 8), Place(0, -1)):
        with pytest.raises(IndexError):
            x.layout("A").element(place)
    with pytest.raises(ValueError, match="shape"):
        replace(x, k=8)


def test_inspect_draws_a_layout(command):
    status, text, _ = command("inspect", "--layout", "v_mfma_f32_32x32x2f32")
    lines = [line.split() for line in text.splitlines()]
    assert status == 0 and "gfx90a: 64 cycles, 256 operations" in text
    assert ["13", "v5", *map(str, range(32, 64))] in lines  # a row of C
    assert lines.count(["1", "v0", *map(str, range(32, 64))]) == 2  # a column of A and a row of B

    report = json.loads(command("inspect", "--layout", "I32_16x16x32_i8", "--json")[1])
    assert report["shape"] == [16, 16, 32] and report["operands"]["C"]["formats"] == ["int32"]
    assert {"row": 13, "col": 2, "lane": 18, "register": 1, "bit": 8} in report["operands"]["B"]["elements"]
