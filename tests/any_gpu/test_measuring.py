import json

import pytest
import torch
from helpers import needs_cuda, python

pytestmark = needs_cuda


@pytest.mark.parametrize(
    ("flag", "method"),
    [
        ("--time-with-events", "graph replays, warm cache, bursts"),
        ("--clear-cache", "host clock, cold cache, bursts"),
    ],
)
def test_a_sweep_records_the_gpu_that_it_ran_on(flag, method):
    done = python("-m", "gemmery", "sweep", "--min-dim", 256, "--max-dim", 256, flag, "--json")
    result = json.loads(done.stdout)
    assert result["device"] == torch.cuda.get_device_name()
    assert [(row["method"], len(row["samples_ms"])) for row in result["rows"]] == [(method, 10)] * 2
    if not torch.version.hip:
        assert result["machine"]["driver"] and all(row["sm_mhz"] > 0 for row in result["rows"])


def test_random_numbers_survive_a_function_that_cannot_be_captured():
    program = """
import torch, gemmery
x = torch.ones(8, device="cuda")
try:
    gemmery.benchmark({"reads": lambda x: x.sum().item()}, x)
except ValueError as error:
    print(error, torch.randn_like(x).shape)
"""
    done = python("-c", program)
    assert "graphs=False torch.Size([8])" in done.stdout, done.stderr
