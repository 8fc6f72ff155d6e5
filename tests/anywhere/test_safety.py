"""No output replaces an input, nothing private leaves the machine, and a small file takes little memory."""

import http.server
import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

import gemmery
from gemmery.bench import compare
from gemmery.planner import lockfile
from gemmery.runtime import messages
from gemmery.tuning.replay import Recording
from gemmery.workloads import document, text, timeline, trace
from gemmery.workloads.reading import read

CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 16}
TABLE = "m,n,k,dtype\n8,8,8,fp32\n"
BENCH = "bench --device cpu --iters 1"
TUNE = "tune --device cpu --budget 1s"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(CONFIG))
    Path("model/modules.json").write_text("[]")
    Path("table.json").write_text(TABLE)
    Path("search.png").write_text("tile,time_ms\n1,2\n2,1\n")
    Path("empty.toml").touch()
    Path("soft.json").symlink_to("model/config.json")
    Path("hard.json").hardlink_to("model/config.json")
    Path("alias").symlink_to(".")
    with gemmery.options(backend="vendor"):
        yield


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{BENCH} --tokens 1 --model model --file {name}"
            for name in ("model/../model/config.json", "soft.json", "hard.json", "model/modules.json")
        ),
        f"{BENCH} --sizes 8 --file new.json --file alias/new.json",
        f"{BENCH} --sizes 8 --file store.json",
        "sweep --device cpu --file store.json",
        f"{TUNE} model --tokens 1 --html alias/model/config.json",
        f"{TUNE} table.json --lock table.json",
        f"{TUNE} table.json --lock new --html alias/new",
        f"{TUNE} table.json --lock store.json",
        "search --replay search.png --plot",
        "search --replay search.png --config empty.toml --event-log empty.toml",
        "search --replay search.png --plot --output-dir new --event-log new/search.png",
        "search --device cpu -k gemm --shape 8 --output-dir . --event-log Sgemm_8_8_8/3/benchmark.txt",
        "verify --shape 8 --file store.json",
    ],
)
def test_no_output_of_the_command_replaces_an_input_or_another_output(line, command, monkeypatch):
    monkeypatch.setenv("GEMMERY_STORE", "store.json")
    before = contents()
    with gemmery.options(backend="own"):
        status, _, error = command(*line.split())
    assert status == 2 and "would overwrite" in error and contents() == before


def test_no_output_of_a_function_replaces_an_input_or_another_output():
    with pytest.raises(ValueError, match="would overwrite"):
        gemmery.tune("model", tokens=1, lock="soft.json")
    report = gemmery.tune("table.json", budget_s=0.1, device="cpu", lock="lock.json")
    before = contents()
    os.chdir("model")
    for save in report.save, report.workload.save:
        with pytest.raises(ValueError, match="would overwrite"):
            save("../table.json")
    with pytest.raises(ValueError, match="would overwrite"):
        report.save("../lock.json")
    os.chdir("..")
    assert contents() == before


def test_results_hold_no_absolute_path(command, tmp_path):
    command(*BENCH.split(), "--sizes", "8,16", "--file", "a.json")
    command(*BENCH.split(), "--sizes", "8", "--file", "b.json")
    for line in (
        f"{TUNE} {tmp_path}/table.json --json --html {tmp_path}/page.html --lock {tmp_path}/lock",
        f"workload {tmp_path}/model --tokens 1 --markdown",
        f"workload ../{tmp_path.name}/table.json --json",
        f"compare {tmp_path}/a.json {tmp_path}/b.json --json",
        f"compare {tmp_path}/a.json {tmp_path}/b.json --markdown",
        f"search --replay {tmp_path}/search.png --plot --output-dir {tmp_path}/out --event-log log --json",
    ):
        status, out, _ = command(*line.split())
        assert status == 0 and tmp_path.name not in out.replace("\\", "")
    assert not any(tmp_path.name.encode() in content for content in contents().values())


def test_another_librarys_error_is_cleaned(monkeypatch):
    monkeypatch.setenv("HOME", "/home/A User")
    error = OSError("no '/home/A User/.triton/x'\n or /scratch/user/lib.so \x1b[2J, see https://a.org/b/c")
    assert messages.cause(error) == r"no '~/.triton/x' or lib.so \x1b[2J, see https://a.org/b/c"


@pytest.mark.parametrize("exists", [False, True])
def test_no_error_passes_on_terminal_escapes(exists, command):
    name = "\x1b]0;title\x07\x9b.lock"
    if exists:
        Path(name).write_text("no products\n")
    for line in (f"workload {name}", f"compare {name} {name}", f"precompile {name}", name, f"--{name}"):
        status, out, error = command(*line.split())
        assert status == 2 and (out + error).strip().isprintable()
    for call in (gemmery.tune, lockfile.read, lambda name: read("table.json").save(f"{name}/x")):
        with pytest.raises(ValueError, match="title") as raised:
            call(name)
        assert str(raised.value).isprintable()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on the loopback address. Yields the model in each request, and whether a token came with it."""
    library = pytest.importorskip("huggingface_hub")
    asked, body = [], json.dumps(CONFIG).encode()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, signed = self.path.partition("/resolve")[0], "Authorization" in self.headers
            asked.append((model, signed))
            status, code = (200, "") if self.path.endswith("/config.json") else (404, "EntryNotFound")
            if not (signed or "public" in model):
                status, code = 401, "GatedRepo" if "gated" in model else "RepoNotFound"
            self.send_response(status)
            headers = {
                "X-Error-Code": code,
                "X-Repo-Commit": "a" * 40,
                "ETag": "b",
                "Content-Length": len(body),
            }
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(library.constants, name, value)
        for name, value in {"HF_TOKEN": "made-up", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield asked
        server.shutdown()


@pytest.mark.parametrize(
    "source, tokens",
    [
        ("acme/public", None),
        (Path("acme/public"), 1),
        *((name, 1) for name in ("acme/run.jsonl", "acme/run.log.1", "logs/run7", "modle/run7", "a/b/c")),
    ],
)
def test_what_may_be_a_mistyped_path_is_not_sent_to_the_hub(source, tokens, hub):
    Path("modles").mkdir()
    with pytest.raises(ValueError, match="no such file or model"):
        read(source, tokens)
    assert not hub


def test_the_token_goes_only_to_a_model_that_needs_it(hub):
    expected = read("model", 1).rows
    assert read("acme/public-1.5b", 1).rows == expected
    with pytest.raises(ValueError, match="write hf://acme/private"):
        read("acme/private", 1)
    assert not any(signed for _, signed in hub)
    assert read("acme/gated", 1).rows == read("hf://acme/private", 1).rows == expected


def test_a_name_inside_a_configuration_is_not_sent_to_the_hub(hub, monkeypatch):
    pytest.importorskip("transformers")
    constants = pytest.importorskip("huggingface_hub.constants")
    client = pytest.importorskip("huggingface_hub").HfApi(constants.ENDPOINT)
    monkeypatch.setattr("transformers.backbone_utils.hf_api", lambda: client, raising=False)
    config = {"model_type": "detr", "backbone": "acme/private", "use_timm_backbone": False}
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="names another model"):
        read("model", 4)
    assert not hub and not constants.HF_HUB_OFFLINE


def test_a_saved_workloads_rows_are_not_held():
    row = {"op": "matmul", "dtype": "float32", "batch": 1, "m": 8, "n": 8, "k": 8, "count": 1}
    rows = ",\n".join([json.dumps(row | {"more": [[]] * 1000})] * 500)
    Path("saved").write_text(f'{{"rows": [{rows}], "format": "gemmery workload", "version": 1}}')
    tracemalloc.start()
    try:
        calls, peak_bytes = read("saved").rows[0].calls, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert calls == 500 and peak_bytes < 20 << 20  # the rows together would take 32 MB


def events(**fields):
    return json.dumps([{"name": "aten::mm"} | {k: make(i) for k, make in fields.items()} for i in range(99)])


@pytest.mark.parametrize(
    "reader, content, message",
    [
        (read, json.dumps({f"key {i}": [0] * 50 for i in range(50)}), "more than 999 parts"),
        (read, events(ts=int), "record fewer steps"),
        (read, events(tid=int), "more than 9 threads"),
        (read, events(name=lambda i: f"a::gemm_{i}_{'x' * 999}"), "distinct entries"),
        (
            read,
            "".join(f"rocblas-bench -m 1 -n 1 -k 1 -r {'x' * i}\n" for i in range(999)),
            "distinct entries",
        ),
        (read, f"rocblas-bench -m 1 -n 1 -k 1 {'x' * (1 << 16)}", "the call is longer"),
        (read, "m,n,k\n" + '"' + f'{"x" * 9999}\n","' * 200, "the row is longer"),
        (Recording.read, "a,time\n" + "".join(f"{'x' * i},1\n" for i in range(999)), "distinct entries"),
        (lockfile.read, "[" + "[]," * 9999, "at most"),
        (lockfile.read, "\n" * 500_001, "at most"),
        (compare.load, '{"a": [' + "[]," * 1_600_000, "more than any result"),
    ],
    ids=range(11),
)
def test_each_reader_limits_what_it_holds(reader, content, message, monkeypatch):
    monkeypatch.setattr(document, "MOST_VALUES", 999)
    monkeypatch.setattr(trace, "_MOST_NUMBERS", 400)
    monkeypatch.setattr(timeline, "_MOST_THREADS", 9)
    monkeypatch.setattr(text.Budget, "MOST_BYTES", 99_999)
    Path("input").write_text(content)
    with pytest.raises(ValueError, match=message):
        reader(Path("input"))
