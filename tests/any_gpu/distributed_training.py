"""Trains with two processes on the CPU, or one on a GPU, and compares with plain training."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import gemmery  # before anything imports Triton

DEVICE, WORLD = ("cuda", 1) if torch.cuda.device_count() else ("cpu", 2)
VENDORS = {"aten::mm", "aten::addmm"}


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()]


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(DEVICE, (WORLD,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def work(rank, folder):
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", f"file://{folder}/meeting", rank=rank, world_size=WORLD
    )
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8)).to(DEVICE)
    x = torch.randn(8, 16, device=DEVICE)
    expected = train(copy.deepcopy(plain), x)
    for wrap in (
        lambda model: nn.parallel.DistributedDataParallel(gemmery.accelerate(model)),
        lambda model: sharded(gemmery.accelerate(model)),
        lambda model: gemmery.accelerate(sharded(model)),
    ):
        model = wrap(copy.deepcopy(plain))
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
        ) as seen:
            torch.testing.assert_close(train(model, x.chunk(WORLD)[rank]), expected)
        assert not VENDORS & {event.key for event in seen.key_averages()}
        gemmery.accelerate(model, undo=True)(x)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    method = "spawn" if DEVICE == "cuda" else "fork"  # which spares importing everything again
    torch.multiprocessing.start_processes(work, (sys.argv[1],), WORLD, start_method=method)
    print("agreed")
