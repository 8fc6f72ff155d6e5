"""The kernels that only complex and `ozaki` plans run, under a configuration of each kind."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_near, following, random

import gemmery
from gemmery import planner
from gemmery.families import FAMILIES, hopper
from gemmery.runtime import device
from gemmery.values.children import ResidueGemm
from gemmery.values.dtypes import OZAKI_MODULI
from gemmery.values.operand import Operand


def one_for_each_kernel(problem):
    gpu = device.gpu_of(device.default())
    plans = [plan for plan in planner.ranking(problem, gpu) if plan.family == hopper.NAME]
    return {plan.kernels(problem, gpu): plan for plan in reversed(plans)}.values(), gpu


def test_residues_are_exact_up_to_the_deepest_sums():
    batch, m, n, k, pitch = len(OZAKI_MODULI) + 1, 203, 1001, ResidueGemm.MOST_K, 1024
    a, b = random(batch, m, k, dtype=torch.int8), random(batch, n, k, dtype=torch.int8)
    a[:, 0], b[:, 0], b[:, 1] = -128, -128, 127
    moduli = torch.tensor([*OZAKI_MODULI, OZAKI_MODULI[0]], device="cuda")[:, None, None]
    expected = (((a.double() @ b.double().mT).long() + moduli // 2) % moduli - moduli // 2).to(torch.int8)
    operands = (
        Operand("int8", m * k, k, 1),
        Operand("int8", n * k, 1, k),
        Operand("int8", m * pitch, pitch, 1),
    )
    problem = ResidueGemm(batch, m, n, k, *operands)
    plans, gpu = one_for_each_kernel(problem)
    for plan in plans:
        out = torch.full((batch, m, pitch), 77, dtype=torch.int8, device="cuda")
        plan.build(problem, gpu)((a, b, out), 1, 1)
        assert torch.equal(out[..., :n], expected), plan.config
        assert (out[..., 1008:] == 77).all(), plan.config


@pytest.mark.parametrize(("m", "n", "k"), [(301, 203, 1999), (12001, 9001, 1501)], ids=["split K", "slabs"])
def test_b_is_embedded_as_it_is_packed(m, n, k):
    a, b = (torch.randn(shape, dtype=torch.complex64, device="cuda") for shape in ((m, k), (n, k)))
    a[1, 2] = 1e36  # its row is summed again, from the operands themselves
    exact = a.cdouble() @ b.cdouble().mH
    row_norms = exact.norm(dim=1, keepdim=True)  # or the large row would excuse the others
    found = gemmery.explain(a, b.mH, precision="bf16x6")
    (child,) = FAMILIES["complex"].children(found.problem, device.gpu_of(a.device))
    plans, _ = one_for_each_kernel(child)
    for plan in list(plans)[: 1 if m > 10000 else None]:
        with following(replace(found.plan, children=(plan,))):
            result = gemmery.matmul(a, b.mH)
        assert_near(result / row_norms, exact / row_norms, 2.4e-6)
