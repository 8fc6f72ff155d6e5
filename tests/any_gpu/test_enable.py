import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_product, python, random

import gemmery
from gemmery import planner
from gemmery.integration import enable
from gemmery.ops import dispatch
from gemmery.ops.options import overridden

M, N, K = (136, 200, 264) if DEVICE == "cuda" else (6, 10, 8)


@pytest.fixture
def launches(monkeypatch):
    """The problems that gemmery's own kernels are launched for."""
    seen, prepare = [], dispatch.Choice.prepare

    def watched(choice, *layer):
        call = prepare(choice, *layer)
        return lambda *args: seen.append(choice.description.problem) or call(*args)

    monkeypatch.setattr(dispatch.Choice, "prepare", watched)
    monkeypatch.setattr(dispatch, "calls", {})
    return seen


CALLS = {
    "mm": (torch.mm, [(M, K), (K, N)]),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, M, K), (2, N, K)]),
    "linear": (F.linear, [(2, M, K), (N, K), (N,)]),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), [(N,), (M, K), (K, N)]),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b, beta=3), [(M, N), (M, K), (K, N)]),
    "baddbmm": (torch.baddbmm, [(M, 1), (2, M, K), (2, K, N)]),
    "addmv": (torch.addmv, [(M,), (M, K), (K,)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_strides_and_gradients_are_pytorchs(name, launches):
    function, shapes = CALLS[name]
    operands = [random(*shape).requires_grad_() for shape in shapes]

    def run():
        result = function(*operands)
        return result, *torch.autograd.grad(result.square().mean(), operands)

    expected = run()
    assert not launches
    with gemmery.enable():
        found = run()
    assert len(launches) >= 2
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, check_stride=True)


@pytest.mark.parametrize("scale_shapes", [[(), ()], [(32, 1), (1, 16)]][: 2 if DEVICE == "cuda" else 1])
def test_eight_bit_products(scale_shapes, launches):
    scales = [random(*shape).abs() for shape in scale_shapes]
    integers, floats = (
        (random(32, 48, dtype=dtype), random(48, 16, dtype=dtype, transposed=True))
        for dtype in (torch.int8, torch.float8_e4m3fn)
    )

    def run():
        return torch._int_mm(*integers), torch._scaled_mm(*floats, *scales, out_dtype=torch.bfloat16)

    expected = run()
    with gemmery.enable():
        torch.testing.assert_close(run(), expected, atol=0.02, rtol=0.02)
    assert len(launches) == 2


def test_blocks_nest_and_reach_other_threads(launches):
    a = random(K, K)
    with gemmery.enable():
        with gemmery.enable():
            pass
        with ThreadPoolExecutor(1) as pool:
            assert_product(pool.submit(torch.mm, a, a).result(), a, a)
        count = len(launches)
        with gemmery.options(backend="vendor"):
            a @ a
    a @ a
    gemmery.enable()
    gemmery.disable()
    a @ a
    assert len(launches) == count > 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(random(2, 3), random(2, 3)),
        lambda: torch.mm(random(2, 2, 3), random(3, 2)),
        lambda: torch.bmm(random(1, 2, 3), random(2, 3, 2)),
        lambda: torch.mm(random(2, 3), random(3, 2).half()),
        lambda: torch.addmm(random(3), random(2, 3), random(3, 2)),
        lambda: random(1, 2).addmm_(random(2, 3), random(3, 2)),
        lambda: torch.mm(random(2, 3), random(3, 2), out=random(2, 2).half()),
    ],
)
def test_errors_are_pytorchs(call):
    with pytest.raises(RuntimeError) as expected:
        call()
    with gemmery.enable(), pytest.raises(RuntimeError) as found:
        call()
    assert str(found.value) == str(expected.value)


def test_out_is_resized_or_written_as_it_lies_and_a_zero_skips_its_operand():
    a, b, by_columns = random(M, K), random(K, N), random(M, N, transposed=True)
    with gemmery.enable():
        resized = torch.mm(a, b, out=random(0))
        assert torch.mm(a, b, out=by_columns) is by_columns
        unread = torch.addmm(random(M, N) * torch.nan, a, b, beta=0)
    assert by_columns.stride() == (1, M)
    for result in (resized, by_columns, unread):
        assert_product(result, a, b)


def test_a_product_that_gemmery_leaves_has_pytorchs_bits(launches):
    a, b = random(M, K), random(K, N)
    expected = a @ b
    with gemmery.enable(), overridden(planner=lambda *_: planner.Plan(planner.VENDOR, "it is faster")):
        assert torch.equal(a @ b, expected) and not launches


def test_run_gives_a_program_its_arguments_and_status_and_lists_its_products(tmp_path):
    (tmp_path / "beside.py").write_text("SIZE = 24")
    (tmp_path / "script.py").write_text(f"""
import sys, torch, beside
a = torch.ones(beside.SIZE, beside.SIZE, device="{DEVICE}")
print(__name__, sys.argv[1:], (a @ a @ a).max().item(), (a.cpu().long() @ a.cpu().long()).max().item())
raise ValueError("the program's own")""")
    command = "-m", "gemmery", "run"
    done = python(*command, tmp_path / "script.py", "--json", GEMMERY_BACKEND="own")
    assert (done.returncode, done.stdout) == (1, "__main__ ['--json'] 576.0 24\n")
    assert "ValueError: the program's own" in done.stderr and "runpy" not in done.stderr
    assert "gemmery ran 67% of" in done.stderr and "not int64" in done.stderr
    assert "GPU time saved: unknown, since" in done.stderr
    done = python(*command, "--json", "--precision", "ieee", tmp_path / "script.py", GEMMERY_BACKEND="vendor")
    report = json.loads(done.stdout)
    assert (
        report["wall_s"] > 0 and report["saved_s"] is None and (DEVICE != "cpu" or report["gpu_busy"] is None)
    )
    row = report["rows"][0]
    assert (row["shape"], row["manner"], row["runner"], row["calls"]) == ("24x24x24", "ieee nn", "PyTorch", 2)
    assert "backend" in row["reason"]


@pytest.mark.parametrize("words", [["nowhere.py"], ["-m", "nowhere"]])
def test_run_names_a_missing_program(words):
    done = python("-m", "gemmery", "run", *words)
    assert done.returncode == 2 and "nowhere" in done.stderr and "Traceback" not in done.stderr


def test_saved_compiled_code_imports_gemmery(tmp_path):
    start = (
        f"import torch\ndef f(a, b): return a @ b\na, b = torch.ones(2, 32, 32, device='{DEVICE}').half()\n"
    )
    saved, script = str(tmp_path / "f.bin"), tmp_path / "save.py"
    script.write_text(f"""import gemmery\n{start}
with gemmery.enable(), torch._dynamo.config.patch(enable_aot_compile=True):  # which PyTorch 2.11 needs
    torch.compile(f, fullgraph=True).aot_compile(((a, b), {{}})).save_compiled_function({saved!r})""")
    done = python(script, GEMMERY_BACKEND="own")
    assert done.returncode == 0, done.stderr
    load = f"f = torch.compiler.load_compiled_function(open({saved!r}, 'rb'))"
    done = python("-c", f"{start}{load}\nimport sys; print(f(a, b).min().item(), 'gemmery' in sys.modules)")
    assert done.stdout == "32.0 True\n", done.stderr


def test_blocks_may_overlap(launches):
    def is_on():
        launches.clear()
        random(M, K) @ random(K, N)
        return bool(launches)

    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(gemmery.enable())
    second.enter_context(gemmery.enable())
    with second:
        first.close()
        assert is_on()
    assert not is_on()


def test_a_kernel_outlives_the_switch_while_another_thread_is_in_it(launches, monkeypatch):
    entered, leave, run = threading.Event(), threading.Event(), dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: (entered.set(), leave.wait(60), run(*args))[-1])
    a, b = random(M, K), random(K, N)
    with ThreadPoolExecutor(1) as pool:
        with gemmery.enable():
            result = pool.submit(torch.mm, a, b)
            assert entered.wait(60)
        kept = bool(enable._installed)
        leave.set()
        assert_product(result.result(), a, b)
        a @ b
    assert kept and len(launches) == 1


def test_switching_beside_threads_that_multiply_or_wait():
    done = python(
        "-c",
        f"""
import gemmery, threading, torch
from gemmery.integration import enable
stop = threading.Event()
a = torch.ones(4, 4, device="{DEVICE}", dtype=torch.{"double" if DEVICE == "cuda" else "long"})
def work():
    while not stop.is_set():
        a @ a
threads = [threading.Thread(target=target) for target in (work, work, stop.wait)]
for thread in threads:
    thread.start()
for _ in range(300):
    with gemmery.enable():
        stop.wait(1e-4)
stop.set()
for thread in threads:
    thread.join()
timer = threading.Timer(60, print)
timer.start()
stop.clear(), stop.wait(0.1), gemmery.disable(), timer.cancel()
assert not enable._installed""",
        GEMMERY_BACKEND="own" if DEVICE == "cpu" else "auto",
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
