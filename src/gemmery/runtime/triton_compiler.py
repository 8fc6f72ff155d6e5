"""Compiles a Triton kernel ahead of its launch, so that what `gemmery inspect` shows is what runs.

Code for NVIDIA GPUs goes into gemmery's cache, which lets a later process run without importing Triton.
"""

import functools
import hashlib
import importlib
import importlib.util
import json
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

from gemmery.runtime import cache
from gemmery.runtime.triton_kernel import Call, function_of, generation, size_types
from gemmery.values.binary import Binary
from gemmery.values.gpu import Gpu

_TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "bool": "u8",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2fnuz": "fp8e5b16",
}
_TENSOR_MEMORY_COLUMNS = 512  # Blackwell's
_compiling = threading.RLock()  # Triton's settings are global


@functools.cache
def builds() -> list[str]:
    """The names and versions of Triton's installed packages, without importing any."""
    spec = importlib.util.find_spec("triton")
    return (
        sorted(x.name for x in Path(spec.origin).parents[1].glob("*triton*.dist-info"))
        if spec and spec.origin
        else []
    )


@functools.cache
def _fingerprint(module: str) -> str:
    """Of Triton's build and of the kernels in each package that holds `module`, without importing any."""
    triton, kernels = (Path(importlib.util.find_spec(name).origin) for name in ("triton", module))  # type: ignore
    packages = kernels.parents[: max(1, module.count("."))]
    texts = [path.read_bytes() for folder in packages for path in sorted(folder.glob("*.py"))]
    sources = [triton.read_bytes(), *(text for text in texts if b"@triton.jit" in text)]
    return hashlib.sha256(repr((builds(), sources)).encode()).hexdigest()


def compiled(call: Call, gpu: Gpu) -> Any:
    """Triton's compiled kernel, by way of Triton's cache."""
    import triton
    from triton.backends.compiler import GPUTarget

    function, types = function_of(call), size_types(call)
    signature = {
        "tensors": tuple("*" + _TRITON_TYPES[operand.dtype] for operand in call.tensors),
        "scalars": ("fp64",) * call.scalars,
        "sizes": tuple(name for name, _ in types),
        "form": "constexpr",
    }
    for name, (index, *_, box) in zip(function.arg_names[4:], call.descriptors, strict=True):
        signature[name] = f"tensordesc<{_TRITON_TYPES[call.tensors[index].dtype]}{list(box)}>"
    constants = {(2, i): 1 for i, (name, _) in enumerate(types) if name == "constexpr"} | {(3,): call.form}
    attributes = {
        (0, i): [["tt.divisibility", operand.alignment_bytes]] + [["tt.pointer_range", 32]] * call.near
        for i, operand in enumerate(call.tensors)
    }
    attributes |= {
        (2, i): [["tt.divisibility", divisor]] for i, (_, divisor) in enumerate(types) if divisor > 1
    }
    target = None  # the current device
    if gpu.generation:
        target = GPUTarget("cuda", generation(gpu), gpu.lanes)
    elif gpu.is_amd:
        target = GPUTarget("hip", gpu.arch, gpu.lanes)
    with _compiling:
        source = triton.compiler.ASTSource(function, signature, constants, attributes)
        return triton.compile(source, target=target, options=call.options)


def _reassembled(kernel: Any, call: Call, arch: str) -> bytes:
    """The same PTX as machine code for another architecture."""
    from triton.compiler import make_backend

    backend = make_backend(kernel.metadata.target)
    ptx = re.sub(r"\.target \w+", f".target {arch}", kernel.asm["ptx"])
    return backend.make_cubin(ptx, {}, backend.parse_options(call.options), int(arch.removeprefix("sm_")))


def _entry(call: Call, gpu: Gpu) -> bytes:
    import triton

    # Triton's own cache would be a second thing that can be damaged or read-only.
    knobs = triton.knobs
    with _compiling, tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.compilation.store_binary_only = folder, False
        kernel = compiled(call, gpu)
        code = _reassembled(kernel, call, gpu.real_arch) if gpu.real_arch else kernel.kernel
    if (kernel.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:  # ptxas has made the kernel a trap
        raise RuntimeError(f"{call.form} needs more tensor memory than {gpu.name} has")
    parameters = re.search(r"\.entry[^(]*\(([^)]*)\)", kernel.asm["ptx"])[1].count(".param")  # type: ignore[index]
    facts = {"shared_bytes": kernel.metadata.shared, "parameters": parameters}
    facts["descriptors"] = kernel.metadata.tensordesc_meta
    return json.dumps(facts).encode() + b"\n" + code


def cubin(call: Call, gpu: Gpu) -> tuple[dict[str, Any], bytes]:
    """How to launch the call's kernel on an NVIDIA GPU, and its machine code."""
    make = functools.partial(_entry, call, gpu)
    inputs = _fingerprint(call.module), gpu.arch, gpu.real_arch, *call.kernel
    line, code = cache.fetch(inputs, make).split(b"\n", 1)
    facts = json.loads(line)
    _check_room(call, gpu, facts["shared_bytes"])
    return facts, code


def _check_room(call: Call, gpu: Gpu, shared_bytes: int) -> None:
    if shared_bytes > gpu.shared_bytes:
        raise RuntimeError(
            f"{call.form} needs {shared_bytes} bytes of shared memory, more than {gpu.name} has"
        )


def _entry_by_tritons_cache(call: Call, gpu: Gpu) -> bytes:
    """For AMD and Intel GPUs, whose launches load the kernel from there."""
    kernel = compiled(call, gpu)
    facts = kernel.metadata.shared, kernel.asm.get("amdgcn", "")
    return json.dumps(facts).encode() + b"\n" + kernel.kernel


def binary(call: Call, gpu: Gpu) -> Binary:
    """The call's kernel, which stays in a cache for its launch. This needs no GPU, unless Intel's."""
    if gpu.generation:
        facts, code = cubin(call, gpu)
        shared_bytes, assembly = facts["shared_bytes"], ""
    else:
        make = functools.partial(_entry_by_tritons_cache, call, gpu)
        line, code = cache.fetch((call, gpu.arch), make, on_disk=False).split(b"\n", 1)
        shared_bytes, assembly = json.loads(line)
        _check_room(call, gpu, shared_bytes)
    return Binary(call.name, code, gpu.lanes * call.warps, shared_bytes, assembly)
