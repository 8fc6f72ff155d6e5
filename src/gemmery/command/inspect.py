"""`gemmery inspect`."""

import itertools
import operator
from typing import Annotated, Any

from typer import Option

from gemmery.bench import inspection
from gemmery.bench.cases import LAYOUTS, CaseFlags
from gemmery.command.flags import DTYPES, Json, Op, Precision, Shape
from gemmery.command.output import listed, print_facts, show


def inspect(
    target: Annotated[
        str | None,
        Option(help="An architecture such as gfx942 or sm_80, or a GPU such as MI250X (default: this one)."),
    ] = None,
    dtype: Annotated[str | None, Option(help=f"{DTYPES} (default: bf16).")] = None,
    shape: Shape = "1024x1024x1024",
    layout: Annotated[
        str,
        Option(help="The operands': nn, nt, tn or tt. Or an MFMA instruction's name, to draw its registers."),
    ] = "nt",
    op: Op = "matmul",
    precision: Precision = None,
    family: Annotated[str | None, Option(help="One that doctor lists (default: the planner's pick).")] = None,
    asm: Annotated[bool, Option("--asm", help="Print the machine code too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the kernel that would run on some GPU.

    It is compiled, to count its instructions, registers and shared memory. That GPU need not be here.

    Example: gemmery inspect --target gfx90a --dtype int8 --shape 1024x1024x1024

    Example: gemmery inspect --layout v_mfma_f32_16x16x16f16
    """
    if layout.lower() in LAYOUTS:
        case = inspection.parse_case(CaseFlags(op, dtype, layout, precision), shape)
        report, draw = inspection.kernels(case, inspection.parse_target(target), family, asm), _print_kernels
    else:
        report, draw = inspection.instruction(layout), _print_instruction
        if target or dtype or precision or family or asm:
            raise ValueError("an instruction's layout is drawn by itself; leave out the other flags")
    (show if as_json else draw)(report)


def _print_kernels(report: dict[str, Any]) -> None:
    plan, bound, kernels = report["plan"], report["bound"], (report, *report["other_kernels"])
    warps, sm = ("waves", "compute unit") if report["target"].startswith("gfx") else ("warps", "SM")
    facts = {
        "Problem": report["problem"],
        "Target": f"{report['target']}, {report['gpu']}",
        "Plan": f"{plan['family']} ({listed(plan['config'])})",
        "Because": plan["reason"],
        "Lower bound": f"{bound['time_us']:.4g} µs, set by {bound['bottleneck']}" if bound else "unknown",
    }
    print_facts(facts)
    for kernel in kernels:
        occupancy = kernel["occupancy"]
        instructions = "\n".join(f"{count} × {name}" for name, count in kernel["instructions"].items())
        facts = {
            "Kernel": f"{kernel['name']}, {kernel['threads']} threads in a block",
            "Instructions": instructions or "no matrix instructions",
            "Registers": f"{kernel['registers']} in each thread",
            "Spills": str(kernel["spills"]),
            "Shared memory": f"{kernel['shared_bytes']:,} of {report['shared_limit_bytes']:,} bytes",
            "Occupancy": f"{occupancy['warps']} of {occupancy['most_warps']} {warps} on each {sm}, "
            f"limited by {' and '.join(occupancy['limited_by'])}",
        }
        print_facts(facts)
    for text in (*report["notes"], *(kernel["assembly"] for kernel in kernels if "assembly" in kernel)):
        print(text)


def _print_instruction(report: dict[str, Any]) -> None:
    rates = (
        f"{arch}: {rate['cycles']} cycles, {rate['flops_per_cycle']} operations a cycle on each compute unit"
        for arch, rate in report["rates"].items()
    )
    summary = f"{report['instruction']}, D[i,j] = Σ A[i,k] B[k,j] + C[i,j]"
    shape = "x".join(map(str, report["shape"]))
    print_facts({"Instruction": summary, "Shape": shape, "Rate": "\n".join(rates)})
    print("A cell is the lane that holds an element, and its line names the register. D lies as C does.")
    for letter, operand in report["operands"].items():
        _draw_operand(letter, operand, report["shape"][0])


def _draw_operand(letter: str, operand: dict[str, Any], size: int) -> None:
    """The elements of one k, or of one row of C, are all in the same register. So A lies on its side."""
    down, across = {"A": ("k", "i"), "B": ("k", "j"), "C": ("i", "j")}[letter]
    shape = " × ".join(map(str, operand["shape"]))
    dtypes, bits = " or ".join(operand["formats"]), operand["bits"]
    print(f"\n{letter}: {shape} {dtypes}, in {operand['registers']} of a lane's registers")
    print(f"{down:>3}  {across + ' =':>10}", *(f"{index:2}" for index in range(size)))
    side = operator.itemgetter("col" if letter == "A" else "row")
    for index, elements in itertools.groupby(sorted(operand["elements"], key=side), side):
        line = list(elements)
        register, bit = line[0]["register"], line[0]["bit"]
        name = f"v[{register}:{register + 1}]" if bits == 64 else f"v{register}"
        name += f"[{bit + bits - 1}:{bit}]" if bits < 32 else ""
        print(f"{index:3}  {name:10}", *(f"{element['lane']:2}" for element in line))
