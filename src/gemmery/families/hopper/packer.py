"""Launches `cuda/pack.cu`, for the operands whose copies are not there already."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemmery.families.hopper import packing, source
from gemmery.runtime import device, driver, planes, torch_private
from gemmery.values.problem import Problem


class Packer:
    """Copies come from PyTorch's allocator, which reuses them only for later work on this stream."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._operands = problem, packing.packed(problem)
        self._indices = [list(problem.operands).index(x.role) for x in self._operands]
        self._allocators = [
            device.allocator((packing.copy_bytes(problem, x),), torch.uint8, device.default())
            for x in self._operands
        ]
        self._stream = functools.partial(torch_private.raw_stream, torch.cuda.current_device())
        self._packers: dict[tuple[int, ...], Callable[[list[int], list[Tensor]], None]] = {}
        self._pack_all = self._packer(tuple(range(len(self._operands))))

    def _packer(self, chosen: tuple[int, ...]) -> Callable[[list[int], list[Tensor]], None]:
        """A function of all tensors' addresses, and of the chosen operands' copies."""
        operands, cubin = [self._operands[i] for i in chosen], source.pack(self._problem).cubin()
        parameters = driver.Parameters.holding(bytes(packing.arguments(self._problem, operands)))
        steps = [
            driver.launcher(driver.load(cubin, name), parameters, blocks, threads)
            for name, blocks, threads in packing.kernels(self._problem, operands)
        ]
        write = functools.partial(struct.Struct("2P").pack_into, parameters.memory)
        jobs = [(job * packing.PackJob.size_bytes(), self._indices[i]) for job, i in enumerate(chosen)]

        def pack(pointers: list[int], copies: list[Tensor]) -> None:
            for (job_at, index), copy in zip(jobs, copies, strict=True):
                write(job_at, pointers[index], copy.data_ptr())
            for step in steps:
                step()

        return pack

    def afresh(self, pointers: list[int]) -> list[Tensor]:
        copies = [allocate() for allocate in self._allocators]
        self._pack_all(pointers, copies)
        return copies

    def sharing(self, tensors: Sequence[Tensor], shared: planes.SharedPlanes) -> list[Tensor]:
        """wgmma reads a plane either way, so an operand's transpose has the same copy."""
        copies, made, stream = [], {}, self._stream()
        for i, (x, index) in enumerate(zip(self._operands, self._indices, strict=True)):
            layout = x.source, x.batches, x.rows, x.cols, stream
            if (copy := shared.get(tensors[index], layout)) is None:
                copy = self._allocators[i]()
                made[i] = tensors[index], layout, copy
            copies.append(copy)
        if chosen := tuple(made):
            if chosen not in self._packers:
                self._packers[chosen] = self._packer(chosen)
            self._packers[chosen]([x.data_ptr() for x in tensors], [copies[i] for i in chosen])
        for entry in made.values():  # only now, since an allocation may have failed
            shared.put(*entry)
        return copies
