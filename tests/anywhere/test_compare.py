import json

import pytest

STEADY = (1, 1.001, 0.999, 1)


def row(size, samples_ms, contender="gemmery", **changes):
    product = {
        "op": "matmul",
        "batch": 1,
        "m": size,
        "n": size,
        "k": size,
        "dtype": "bfloat16",
        "layout": "nt",
    }
    return product | {"contender": contender, "samples_ms": list(samples_ms), "method": "by hand"} | changes


def scaled(factor):
    return [factor * sample for sample in STEADY]


def result(*rows, **changes):
    return {"version": 1, "device": "A GPU", "machine": {"driver": "1"}, "rows": list(rows)} | changes


@pytest.fixture
def compare(command, tmp_path):
    def run(a, b, *flags):
        paths = tmp_path / "a.json", tmp_path / "b.json"
        for path, content in zip(paths, (a, b), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return command("compare", *paths, *flags)

    return run


def verdicts(out):
    return [row["verdict"] for row in json.loads(out)["rows"]]


def test_each_row_of_b_gets_a_verdict_whatever_its_place(compare):
    a = result(*(row(size, STEADY) for size in (1, 2, 3, 4)))
    b = result(row(4, (0.5, 1, 1.6)), row(3, scaled(1.005)), row(2, scaled(1.03)), row(1, scaled(0.9)))
    status, out, error = compare(a, b, "--json")
    assert (status, verdicts(out), error) == (0, ["faster", "slower", "tie", "too noisy"], "")
    assert json.loads(out)["rows"][1]["ratio"] == pytest.approx(1.03)
    assert "+3.0%" in compare(a, b)[1]


@pytest.mark.parametrize(
    ("factor", "flags", "status"),
    [(1.03, (), 1), (0.9, (), 0), (1.03, ("--tolerance", 5), 0), (1.03, ("--contender", "PyTorch"), 0)],
)
def test_the_gate(factor, flags, status, compare):
    a, b = (result(row(8, STEADY, "pytorch"), row(8, scaled(x))) for x in (1, factor))
    assert compare(a, b, "--fail-on-slower", *flags)[0] == status


@pytest.mark.parametrize(
    ("b", "said"),
    [
        (result(row(8, STEADY), device="Another"), "device is A GPU in A and Another in B"),
        (result(row(8, STEADY), machine={"driver": "2"}), "machines differ: driver"),
        (result(row(8, STEADY, method="by eye")), "methods differ"),
        (result(row(8, STEADY), row(8, STEADY)), "A has no time for matmul bfloat16 nt 8x8x8"),
        (result(row(8, STEADY), warnings=["It was shared."]), "b.json: It was shared."),
    ],
)
def test_warnings(b, said, compare):
    status, out, error = compare(result(row(8, STEADY)), b, "--json")
    assert status == 0 and said in error and said in json.loads(out)["warnings"][0]


@pytest.mark.parametrize(("torch_version", "verdict"), [("2.11", "too noisy"), ("2.12", "slower")])
def test_pytorchs_unchanged_rows_show_how_noisy_the_machine_is(torch_version, verdict, compare):
    moves = (0.9, 0.95, 1.04, 1.1, 1.15)
    a = result(row(8, STEADY), *(row(i, STEADY, "pytorch") for i in range(5)), versions={"torch": "2.11"})
    controls = (row(i, scaled(move), "pytorch") for i, move in enumerate(moves))
    _, out, error = compare(
        a, result(row(8, scaled(1.05)), *controls, versions={"torch": torch_version}), "--json"
    )
    assert verdicts(out)[0] == verdict and ("moved by +4%" in error) == (verdict == "too noisy")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_is_read_as_shells_save_it(encoding, compare):
    a = result(row(8, STEADY, name="naïve"))
    text = f"a warning\r\n{json.dumps(a, indent=2, ensure_ascii=False)}\r\nWrote a.png\r\n"
    assert verdicts(compare(a, text.encode(encoding), "--json")[1]) == ["tie"]


@pytest.mark.parametrize(
    "flags",
    [("bench", "--sizes", "8,2x8x8x8", "--iters"), ("sweep", "--min-dim", 8, "--max-dim", 8, "--num-iters")],
)
def test_real_results_are_read(flags, compare, command):
    saved = command(*flags, 1, "--device", "cpu", "--json")[1].encode()
    assert verdicts(compare(saved, saved, "--json")[1]) == ["too noisy"] * len(json.loads(saved)["rows"])


@pytest.mark.parametrize(
    ("b", "named"),
    [
        (b"", "holds no result"),
        (b"\x89PNG\xff", "holds no result"),
        (b'{"version": 1, "ro', "not valid JSON"),
        pytest.param(b'{"a":' * 100_000, "not valid JSON", id="deep"),
        (2 * json.dumps(result(row(8, STEADY))).encode(), "more than one"),
        (result(version=2), "version 2"),
        ({"version": 1}, "'rows'"),
        (result(5), "row 1"),
        (result(row("8", STEADY)), "'m'"),
        *(
            (result(row(8, samples)), "samples_ms")
            for samples in ([], [0], [-1], ["1"], [float("nan")], [10**400])
        ),
        (result(row(9, STEADY)), "no GEMM in common"),
    ],
)
def test_a_bad_file_gets_one_line(b, named, compare):
    status, out, error = compare(result(row(8, STEADY)), b)
    assert status == 2 and not out and error.count("\n") == 1 and named in error and "b.json" in error


def test_a_missing_file_is_named(command, tmp_path):
    status, _, error = command("compare", tmp_path / "gone.json", tmp_path)
    assert status == 2 and "gone.json" in error
