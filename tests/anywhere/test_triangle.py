"""Which calls count as `x @ x.mT`, and the tiles that they then get."""

import itertools

import pytest
import torch
from helpers import H100

import gemmery
from gemmery.families import hopper
from gemmery.families.hopper.tiling import Grid
from gemmery.ops import dispatch
from gemmery.ops.operation import Operation, Settings
from gemmery.ops.options import current_options


def gram_of(a, b, **settings):
    call = Operation.of(Settings("gemm", **settings), (a, b))
    call.aliased = True
    return call.special_case(call.describe(current_options()).problem)


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_operands_that_only_share_their_first_element_are_no_gram():
    x, batch = blank(2048, 2048), blank(2, 2048, 512)
    assert gram_of(x, x.T) and gram_of(x.T, x) and gram_of(batch, batch.mT)
    assert not gram_of(x, x)
    assert not gram_of(x, x[:1024].T)
    assert not gram_of(x[:, :1024], x[:, ::2].T)
    assert not gram_of(batch, batch[:1].expand_as(batch).mT)
    assert not gram_of(x, x.T, activation="relu")


@pytest.mark.skipif(hopper.missing(H100) is not None, reason="needs NVRTC")
def test_each_call_compares_its_own_addresses(monkeypatch):
    monkeypatch.setattr(dispatch, "calls", {})
    monkeypatch.setattr(dispatch, "gpu_for", lambda *_: H100)
    monkeypatch.setattr(dispatch.Choice, "prepare", lambda x, _: lambda *_: "symmetric" in x.plan.reason)
    x, y = torch.empty(2, 512, 8, dtype=torch.bfloat16)
    assert [gemmery.matmul(a, b.T) for a, b in ((x, x), (x, y), (y, y))] == [True, False, True]


def test_the_tiles_are_those_that_reach_the_lower_triangle():
    x = blank(3, 1100, 512)
    problem, _ = gram_of(x, x.mT)
    space = hopper.space(problem, H100)
    for config, tiles in zip(space, Grid(problem, H100, space.columns).tiles, strict=True):
        height, width = 64 * config["warpgroups"] * config["cluster_m"], config["width"] * config["cluster_n"]
        corners = itertools.product(range(0, 1100, height), range(0, 1100, width))
        assert tiles == 3 * sum(col < row + height for row, col in corners), config
