"""What users stored with earlier releases still opens. `tests/released` has a folder for each of those."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, assert_near, random
from torch import nn

import gemmery
from gemmery import migrations

FOLDER = Path(__file__).parent.parent / "released" / "b0b1dde"
MADE_WITH = json.loads((FOLDER / "made_with.json").read_text())
SCHEMES = ["int4", "int8", "float8", "mxfp4", "nvfp4"]


@pytest.fixture(autouse=True)
def quick():
    """The kernels have tests of their own, and the interpreter is slow."""
    with gemmery.options(backend="vendor" if DEVICE == "cpu" else "own"):
        yield


def release(version):
    return tuple(map(int, version.split(".")[:2]))


def load(name, library=None):
    if library and release(pytest.importorskip(library).__version__) != release(MADE_WITH[library]):
        pytest.skip(f"it holds objects of {library} {MADE_WITH[library]}")
    return torch.load(FOLDER / name, weights_only=False, map_location=DEVICE)


@torch.no_grad()
def assert_same_output(model, saved, share=3e-4):
    y = model(saved["x"])
    assert_near(getattr(y, "logits", y), saved["y"], share)


@pytest.mark.parametrize(
    ("name", "library"),
    [
        *((name, None) for name in ("plain", "fused", "modules", "quantized_model", "float8_activations")),
        *((name, "transformers") for name in ("conv1d", "experts", "quantized_experts", "loss")),
        ("lora", "peft"),
        ("../1d553be/accelerated", None),
    ],
)
def test_a_pickled_model(name, library):
    saved = load(f"{name}.pt", library)
    assert_same_output(saved["model"], saved, 0.1 if name in ("lora", "float8_activations") else 3e-4)


def test_a_pickled_model_still_trains_on_the_fused_loss():
    saved = load("loss.pt", "transformers")
    output = saved["model"].train()(saved["x"], labels=saved["x"])
    output.loss.backward()
    assert type(output.logits) is not torch.Tensor
    torch.testing.assert_close(output.loss, saved["loss"], rtol=1e-4, atol=0)


def test_a_pickled_model_can_be_undone():
    saved = load("fused.pt")
    model = gemmery.accelerate(saved["model"], undo=True)
    assert [type(x) for x in model.modules()] == [nn.Sequential, nn.Linear, nn.GELU, nn.Linear]
    assert_same_output(model, saved)


def test_pickled_quantized_weights():
    for saved in load("quantized.pt").values():
        weight, values = saved["weight"], saved["values"]
        assert weight.scheme == saved["scheme"]
        torch.testing.assert_close(weight.dequantize(torch.float32), values, rtol=1e-6, atol=0)
        if weight.ndim == 2:
            x = random(3, weight.shape[1], dtype=torch.float16)
            with gemmery.options(backend="own"):  # the kernels read the stored layout
                y = gemmery.linear(x, weight).float()
            assert_near(y, x.float() @ values.T, 4e-3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_state_dict(scheme):
    saved = load("state_dicts.pt")[scheme]
    model = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 16)).to(DEVICE)
    gemmery.accelerate(model, weights=scheme).load_state_dict(saved["state"])
    assert_same_output(model, saved)


@pytest.mark.parametrize("name", [*SCHEMES, "experts_int4"])
def test_a_saved_folder(name):
    pytest.importorskip("transformers")
    model = gemmery.from_pretrained(FOLDER / f"pretrained_{name}").to(DEVICE)
    assert_same_output(model, load(f"pretrained_{name}/expected.pt"))


def test_the_operators_keep_their_schemas():
    for name, schema in json.loads((FOLDER / "operators.json").read_text()).items():
        now = getattr(torch.ops.gemmery, name).default._schema
        assert now.is_backward_compatible_with(torch._C.parse_schema(schema))


def test_an_exported_program():
    if release(torch.__version__) < release(MADE_WITH["torch"]):
        pytest.skip("a later PyTorch exported it")
    saved = torch.load(FOLDER / "exported_expected.pt")
    y = torch.export.load(FOLDER / "exported.pt2").module()(*saved["inputs"])
    torch.testing.assert_close(y, saved["y"], rtol=1e-4, atol=1e-4)


def test_a_fresh_process_finds_every_name_that_has_moved():
    names = [f"cgemmery.{module}\n{name}\n." for module, own in migrations.MOVED.items() for name in own]
    program = f"import pickle\nfor name in {names}: assert callable(pickle.loads(name.encode()))"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
