"""A green context is planned as a GPU of its own size."""

import contextlib

import pytest
import torch
from helpers import assert_product, random
from torch.cuda.green_contexts import GreenContext

import gemmery
from gemmery.families import hopper
from gemmery.runtime import device as devices


@contextlib.contextmanager
def inside(context, by_stream):
    torch.cuda.synchronize()
    if by_stream:
        with torch.cuda.stream(stream := context.Stream()):
            yield
        stream.synchronize()
    else:
        context.set_context()
        try:
            yield
        finally:
            context.pop_context()
    torch.cuda.synchronize()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("by_stream", [True, False])
@pytest.mark.parametrize("sms", [32, 114])
def test_a_green_context(sms, by_stream, monkeypatch):
    device, built, build = devices.default(), [], hopper.build
    monkeypatch.setattr(
        hopper, "build", lambda problem, gpu, *rest: (built.append(gpu), build(problem, gpu, *rest))[1]
    )
    whole, context = devices.gpu_of(device), GreenContext.create(num_sms=sms, device_id=device.index)
    rows = sms + by_stream  # so that no other test has prepared these calls
    pairs = [
        (random(m, k, dtype=torch.bfloat16), random(k, n, dtype=torch.bfloat16, transposed=True))
        for m, n, k in (
            (2000 + rows, 3072, 512),
            (rows, 256, 16384),
            (rows // 8, 4096, 4096 + 64 * by_stream),
        )
    ]
    with inside(context, by_stream):
        part = devices.gpu_of(device)
        results = [gemmery.matmul(*pair) for pair in pairs]
    assert sms <= part.sms < sms + 8 and part.name != whole.name  # the driver rounds up to eights
    assert part.clusters[0] == part.sms and set(built) == {part}
    built.clear()
    results += [gemmery.matmul(*pair) for pair in pairs]
    assert set(built) == {whole}
    for result, pair in zip(results, pairs * 2, strict=True):
        assert_product(result, *pair)
