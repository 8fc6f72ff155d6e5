"""Replays a program from Python, as a function that is written out for it. For a plain GEMM that is about:

    def replay(inputs, _, *scalars):
        tensors = (allocate0(), *inputs)
        stream = raw_stream(0)
        p0, p1, p2 = tensors[0].data_ptr(), tensors[1].data_ptr(), tensors[2].data_ptr()
        if descriptor1.address != p1: descriptor1.point_at(p1)
        ...
        write4(scalars[0], scalars[1], p1, p2, p0)
        add_to_graph(kernel5, tensors, stream) if stream and capturing() else kernel5.launch(stream)
        return tensors[0]

A loop over the steps and their patches would take half as long again.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from gemmery.runtime import device as devices
from gemmery.runtime import torch_private
from gemmery.runtime.triton_launcher import ByTriton
from gemmery.values.gpu import Gpu
from gemmery.values.launches import (
    ONE,
    TENSOR_MAP_BYTES,
    Address,
    CudaStep,
    Rows,
    Scalar,
    Steps,
    TensorMap,
    without,
)

_compile = functools.lru_cache(1024)(compile)


def _add_to_graph(kernel: Any, tensors: Sequence[torch.Tensor], stream: int) -> None:
    from gemmery.runtime import capture

    step = kernel.step
    if not capture.supported():
        kernel.launch(stream)
    elif step.placement and devices.graph_overlap.get():
        streamed = [(tensors[i].data_ptr() + offset, size) for (i, offset), size in step.streamed]
        step.placement.place(kernel, streamed)
    else:
        kernel.add_to_graph()


class _Writer:
    def __init__(self, missing_rows: int) -> None:
        self.resized = functools.partial(without, missing_rows)
        self.names: dict[str, Any] = {
            "add_to_graph": _add_to_graph,
            "capturing": devices.capturing,
            "raw_stream": torch_private.raw_stream,
        }

    def name(self, kind: str, value: Any) -> str:
        self.names[name := f"{kind}{len(self.names)}"] = value
        return name

    def value(self, patch: Any) -> tuple[str, str]:
        """Its code in the module `struct`, and its expression."""
        if isinstance(patch, Address):
            return "P", f"p{patch.buffer} + {patch.offset_bytes}".removesuffix(" + 0")
        if isinstance(patch, Scalar):
            return patch.code, "1" if patch.position == ONE else f"scalars[{patch.position}]"
        return "i", f"{self.name('counter', patch.for_stream)}(stream)"

    def point(self, layout: TensorMap, parameters: Any, at: int) -> Iterator[str]:
        from gemmery.runtime import driver  # only a CUDA machine has it

        shape, strides_bytes, box = map(self.resized, (layout.shape, layout.strides_bytes, layout.box))
        if all(box):
            layout = layout._replace(shape=shape, strides_bytes=strides_bytes, box=box)
            descriptor = self.name("descriptor", driver.Descriptor(layout, parameters, at))
            _, address = self.value(layout.address)
            yield f"if {descriptor}.address != {address}: {descriptor}.point_at({address})"

    def launch(self, step: CudaStep) -> Iterator[str]:
        from gemmery.runtime import driver

        streamed = tuple(map(self.resized, step.streamed))
        kernel, end = driver.Kernel(replace(step, grid=self.resized(step.grid), streamed=streamed)), 0
        memory = kernel.parameters.memory
        runs: list[tuple[int, list[str], list[str]]] = []  # of patches with only padding between them
        for at, patch in step.patches:
            if isinstance(patch, TensorMap):
                yield from self.point(patch, kernel.parameters, at)
                continue
            if isinstance(patch, Rows):
                struct.pack_into("i", memory, at, *self.resized([patch]))
                continue
            if not runs or runs[-1][0] % 8 or at - end >= TENSOR_MAP_BYTES or any(memory[end:at]):
                runs.append((end := at, [], []))
            code, value = self.value(patch)
            runs[-1][1].append(f"{at - end}x{code}")
            runs[-1][2].append(value)
            end = at + struct.calcsize(code)
        for at, codes, values in runs:
            write = functools.partial(struct.Struct("".join(codes)).pack_into, memory, at)
            yield f"{self.name('write', write)}({', '.join(values)})"
        name = self.name("kernel", kernel)
        # The default stream cannot be captured, and asking for the stream is the quicker question.
        yield f"add_to_graph({name}, tensors, stream) if stream and capturing() else {name}.launch(stream)"


def written(
    steps: Steps,
    gpu: Gpu,
    device: torch.device,
    allocators: Sequence[Any],
    returned: int | slice,
    missing_rows: int,
) -> Callable[..., Any]:
    """It has the kernels' parameters, and so belongs to one thread. `device` must be the current one."""
    writer = _Writer(missing_rows)
    lines = [f"tensors = ({''.join(writer.name('allocate', x) + '(), ' for x in allocators)}*inputs,)"]
    if buffers := sorted({x.buffer for step in steps if isinstance(step, CudaStep) for x in step.addresses}):
        lines += [
            f"stream = raw_stream({device.index})",
            *(f"p{i} = tensors[{i}].data_ptr()" for i in buffers),
        ]
    for step in steps:
        if isinstance(step, CudaStep):
            lines += writer.launch(step)
        else:
            by_triton = ByTriton(step, gpu, missing_rows)
            lines.append(f"{writer.name('kernel', by_triton)}.launch(tensors, (*scalars, 1))")
    lines.append(f"return tensors[{returned}]")
    source = "\n    ".join(["def replay(inputs, _, *scalars):", *lines])
    exec(_compile(source, "<replay>", "exec"), writer.names)
    return writer.names.pop("replay")
