"""Whole models: quantized in place, saved, loaded from other tools' checkpoints, and compiled."""

import contextlib
import copy
import functools
import json

import pytest
import torch
from helpers import DEVICE, assert_near, random, relative_error
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.flop_counter import FlopCounterMode

import gemmery
from gemmery.integration.inductor import rewriting
from gemmery.integration.quantized_state import weights_of
from gemmery.ops.quantized import layout, writing

hf = pytest.importorskip("transformers")
streaming = pytest.importorskip("gemmery.integration.huggingface.streaming")
files = pytest.importorskip("safetensors.torch")
BF16 = torch.bfloat16
ROUNDING = 0.025  # a loaded model is accelerated as a whole, so it may fuse and round differently
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 40},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"num_local_experts": 3, "num_experts_per_tok": 2, "pad_token_id": 0, "initializer_range": 0.1},
}


@pytest.fixture(autouse=True)
def quick():
    """The kernels have tests of their own, and the interpreter is slow."""
    with gemmery.options(backend="vendor" if DEVICE == "cpu" else "own"):
        yield


def model_of(kind, **settings):
    config = hf.AutoConfig.for_model(kind, **({} if kind == "gpt2" else SIZES) | settings)
    return hf.AutoModelForCausalLM.from_config(config, dtype=BF16).to(DEVICE).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(1, 7, device=DEVICE)[None]).logits.float()


def stored_tensors(model):
    return [
        x for w in model.parameters() if isinstance(w, gemmery.Quantized) for x in w.packed.tensors.values()
    ]


def quantized_names(model):
    return {name.rpartition(".")[2] for name, x in model.named_modules() if weights_of(x)}


@pytest.mark.parametrize(
    ("kind", "scheme", "settings"),
    [
        ("llama", "int4", {"attention_bias": True, "tie_word_embeddings": True}),
        ("gpt2", "int8", {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 40}),
        ("mixtral", "nvfp4", {}),
        ("qwen3_moe", "float8", {}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_a_model_is_quantized_saved_and_loaded(kind, scheme, settings, tmp_path):
    model = model_of(kind, **settings)
    twin, shared = copy.deepcopy(model), model.config
    gemmery.accelerate(model, weights=scheme)
    assert not hasattr(shared, "quantization_config")
    assert isinstance(model.lm_head.weight, nn.Parameter)
    for name, module in model.named_modules():
        for key, weight in weights_of(module).items():
            twin.get_parameter(f"{name}.{key}").data.copy_(weight)
    assert_near(expected := logits(model), logits(twin), 0.1)
    assert ("experts" in quantized_names(model)) == (kind not in ("llama", "gpt2"))

    model.save_pretrained(tmp_path)
    loaded, info = gemmery.from_pretrained(tmp_path, device_map=DEVICE, output_loading_info=True)
    assert not any(info.values())
    assert quantized_names(loaded) == quantized_names(model)
    assert loaded.config.quantization_config == model.config.quantization_config
    assert_near(logits(loaded), expected, 6e-3)
    loaded.save_pretrained(tmp_path / "again")
    first, second = (files.load_file(x / "model.safetensors") for x in (tmp_path, tmp_path / "again"))
    assert first.keys() == second.keys()
    torch.save(model, tmp_path / "whole.pt")
    assert torch.equal(logits(torch.load(tmp_path / "whole.pt", weights_only=False)), expected)


def rewrite_checkpoint(model, folder, settings, pack):
    """`pack` takes a key and a tensor, and gives the tensors that replace it, if any."""
    model.save_pretrained(folder)
    state = files.load_file(folder / "model.safetensors")
    tensors = {
        name: y.contiguous() for key, x in state.items() for name, y in (pack(key, x) or {key: x}).items()
    }
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": settings} if settings else {}))
    )


def as_gptq(key, x):
    if "experts" not in key and "_proj.weight" not in key:
        return None
    written = writing.write(gemmery.quantize(x.half(), "int4", group_size=16).packed)
    parts = {"qweight": "weight_packed", "qzeros": "weight_zero_point", "scales": "weight_scale"}
    return {key.removesuffix("weight") + name: written[part].T for name, part in parts.items()}


def as_gpt_oss(key, x):
    if not key.endswith("_proj"):
        return None
    weight = gemmery.quantize(x.mT, "mxfp4")
    codes, scales = (
        layout.unpack_codes(weight.codes, weight.k),
        layout.unpack_scales(weight.scales, x.shape[2]),
    )
    return {
        f"{key}_blocks": layout.octets(codes).unflatten(2, (-1, 16)),
        f"{key}_scales": scales[..., : weight.k // 32],
    }


def as_float8(key, x):
    if not key.endswith("_proj.weight"):
        return None
    weight = gemmery.quantize(x, "float8")
    return {key: weight.codes, f"{key}_scale_inv": weight.scales}


GPTQ = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}


@pytest.mark.parametrize(
    ("kind", "settings", "pack", "sizes"),
    [
        ("mixtral", GPTQ, as_gptq, {}),
        ("gpt_oss", {"quant_method": "mxfp4"}, as_gpt_oss, {}),
        (
            "qwen3_moe",
            {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
            as_float8,
            {"moe_intermediate_size": 128},
        ),
    ],
)
def test_other_tools_checkpoints_load_with_their_experts(kind, settings, pack, sizes, tmp_path):
    model = model_of(kind, num_local_experts=2, **sizes)
    rewrite_checkpoint(model, tmp_path, settings, pack)
    loaded, info = gemmery.from_pretrained(tmp_path, device_map=DEVICE, output_loading_info=True)
    assert not any(info.values())
    assert "experts" in quantized_names(loaded)
    assert relative_error(logits(loaded), logits(model)) <= 0.35
    ours, theirs = (x.model.layers[0].mlp.experts for x in (loaded, model))
    for name in ("gate_up_proj", "down_proj"):
        values, original = getattr(ours, name).dequantize(), getattr(theirs, name)
        assert relative_error(values, original) <= 0.13
        assert_near(values, original, 0.5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (GPTQ | {"bits": 8}, "bits=8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "version='gemv'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "transform_config",
        ),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (GPTQ, "no layer of the checkpoint is"),
    ],
)
def test_other_variants_are_refused_by_name(settings, words, tmp_path):
    rewrite_checkpoint(model_of("llama"), tmp_path, settings, lambda *_: None)
    with pytest.raises(ValueError, match=words):
        gemmery.from_pretrained(tmp_path)


def with_scales_called(suffix):
    """Stacked experts too."""

    def pack(key, x):
        if key.endswith(("_proj.weight", "_proj")):
            scale = x.float().abs().amax((-2, -1), keepdim=True) / 448
            return {key: (x / scale).to(torch.float8_e4m3fn)} | ({key + suffix: scale} if suffix else {})
        return None

    return pack


@pytest.mark.parametrize(
    ("kind", "settings", "suffix", "words"),
    [
        ("gpt_oss", {"quant_method": "fp8"}, None, "'weight_scale_inv' is missing"),
        ("llama", {"quant_method": "fp8"}, None, "'weight_scale_inv' is missing"),
        ("llama", {"quant_method": "fp8"}, "_multiplier", "weight_multiplier"),
        ("llama", None, "_scale", "down_proj: its weight_scale is not in a format"),
        ("gpt_oss", None, "_scale_inv", "experts: its down_proj_scale_inv is not in a format"),
    ],
)
def test_codes_are_never_taken_for_weights(kind, settings, suffix, words, tmp_path):
    rewrite_checkpoint(model_of(kind), tmp_path, settings, with_scales_called(suffix))
    with pytest.raises(ValueError, match=words):
        gemmery.from_pretrained(tmp_path)


@pytest.mark.parametrize(("kind", "size"), [("llama", 32), ("llama", 192), ("qwen3_moe", 64)])
def test_int8_with_groups_is_loaded_changed_and_saved(kind, size, tmp_path):
    def pack(key, x):
        if not key.endswith("_proj.weight"):
            return None
        groups = x.float().unflatten(1, (-1, size))
        scales = (groups.abs().amax(2, True) / 126).to(BF16)
        words = ((groups / scales).round() + 128).byte().flatten(1).view(torch.int32)
        return {f"{key}_packed": words, f"{key}_scale": scales[..., 0], f"{key}_shape": torch.tensor(x.shape)}

    model = model_of(kind, hidden_size=192, intermediate_size=384, moe_intermediate_size=128, head_dim=96)
    rewrite_checkpoint(model, tmp_path, {"quant_method": "compressed-tensors"}, pack)
    loaded = gemmery.from_pretrained(tmp_path, device_map=DEVICE)
    assert_close_weights(loaded, model, 0.009)
    assert_near(logits(loaded), logits(dequantized(loaded)), 0.1)
    name = "model.layers.0.self_attn.o_proj.weight"
    loaded.get_parameter(name).copy_(model.get_parameter(name).data.normal_(std=0.1))
    assert_close_weights(loaded, model, 0.009)
    loaded.save_pretrained(tmp_path / "again")
    assert_near(
        logits(gemmery.from_pretrained(tmp_path / "again", device_map=DEVICE)), logits(loaded), ROUNDING
    )
    pytest.importorskip("compressed_tensors")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again", device_map=DEVICE)
    assert_near(logits(theirs), logits(loaded), 0.1)


def as_modelopt_nvfp4(key, x):
    if not key.endswith(("_proj.weight", "_proj")):
        return None
    stacked = x.ndim == 3  # gpt-oss's, by columns
    written = [writing.write(y) for y in gemmery.quantize(x.mT if stacked else x, "nvfp4").packed.matrices]
    codes, scales, overall = (
        torch.stack([y[f"weight_{part}"] for y in written]) for part in ("packed", "scale", "global_scale")
    )
    if stacked:
        return {key: codes.mT, f"{key}_weight_scale": scales.mT, f"{key}_weight_scale_2": 1 / overall[:, 0]}
    return {key: codes[0], f"{key}_scale": scales[0], f"{key}_scale_2": 1 / overall[0, 0]}


@pytest.mark.parametrize(
    ("kind", "algorithm", "pack"),
    [
        ("llama", "FP8", with_scales_called("_scale")),
        ("qwen3_moe", "NVFP4", as_modelopt_nvfp4),
        ("gpt_oss", "NVFP4", as_modelopt_nvfp4),
        ("llama", "NVFP4_AWQ", as_modelopt_nvfp4),
    ],
)
def test_model_optimizers_checkpoints(kind, algorithm, pack, tmp_path):
    rewrite_checkpoint(model := model_of(kind), tmp_path, None, pack)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    with pytest.raises(ValueError, match="nvfp4_awq") if "AWQ" in algorithm else contextlib.nullcontext():
        assert_close_weights(gemmery.from_pretrained(tmp_path, device_map=DEVICE), model, 0.12)


def assert_close_weights(loaded, model, tolerance):
    for name, x in model.named_parameters():
        weight = loaded.get_parameter(name)
        assert isinstance(weight, gemmery.Quantized) == name.endswith(("_proj.weight", "_proj"))
        assert torch.equal(weight, x) or relative_error(weight + 0, x) <= tolerance


def in_blocks(key, x):
    if key.endswith(("_proj.weight", "_proj")):
        weight = gemmery.quantize(x, "float8")
        return {key: weight.codes, f"{key}_scale_inv": weight.scales}
    return None


@pytest.mark.parametrize("pack", [with_scales_called("_scale_inv"), in_blocks], ids=["whole", "blocks"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_stacked_float8_experts(kind, pack, tmp_path):
    """Their second weight is square, so that only the module says which way it lies."""
    model = model_of(kind, hidden_size=192, intermediate_size=192, moe_intermediate_size=192)
    model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    rewrite_checkpoint(model, tmp_path, {"quant_method": "fp8"}, pack)
    loaded, info = gemmery.from_pretrained(tmp_path, device_map=DEVICE, output_loading_info=True)
    assert not any(info.values())
    assert_close_weights(loaded, model, 0.03)
    loaded.save_pretrained(tmp_path / "again")
    assert_near(
        logits(gemmery.from_pretrained(tmp_path / "again", device_map=DEVICE)), logits(loaded), ROUNDING
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"weights": "int4", "group_size": 32, "skip": ["*.down_proj", "*.0.self_attn"]}),
        ("llama", {"weights": "float8", "activations": "float8"}),
        ("mixtral", {"weights": "nvfp4"}),
        ("gpt_oss", {"weights": "mxfp4"}),
        ("gpt2", {"weights": "int8"}),
    ],
)
def test_a_model_is_quantized_as_it_loads(kind, settings, tmp_path, monkeypatch):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 40}
    model = model_of(kind, **sizes if kind == "gpt2" else {"num_hidden_layers": 2})
    model.save_pretrained(tmp_path)
    expected, waiting = gemmery.accelerate(model, **settings), []

    def convert(self, *args, convert=streaming.Quantizer.convert, **kwargs):
        others = convert(self, *args, **kwargs)
        loaded = (x for x in kwargs["model"].parameters() if not x.is_meta)
        waiting.append(sum(isinstance(x, gemmery.Quantized) for x in loaded))
        return others

    monkeypatch.setattr(streaming.Quantizer, "convert", convert)
    loaded, info = gemmery.from_pretrained(tmp_path, device_map=DEVICE, output_loading_info=True, **settings)
    assert not any(info.values())
    # No more than Q and K wait for a partner, and none is left for `accelerate`.
    assert all(arrived - done <= 2 for arrived, done in enumerate(waiting, 1))
    assert waiting[-1] == sum(isinstance(x, gemmery.Quantized) for x in expected.parameters())
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert loaded.config.quantization_config == expected.config.quantization_config
    assert torch.equal(logits(loaded), logits(expected))


def test_loading_names_a_mistake(tmp_path):
    model = model_of("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    for settings, kind, words in [
        ({"weights": "nvfp4"}, ValueError, r"up_proj\.weight has values that are not finite"),
        ({"weights": "int4", "group_size": 24}, ValueError, "multiple of 16"),
        ({"group_size": 32}, ValueError, "needs weights"),
        ({"weights": "int4", "skip": [nn.Linear]}, TypeError, "patterns"),
        ({"weights": "int4", "device_map": {"": "disk"}}, ValueError, "not to disk"),
    ]:
        with pytest.raises(kind, match=words):
            gemmery.from_pretrained(tmp_path, **settings)
    with pytest.warns(UserWarning, match="no module matches skip='q_proj'"):
        loaded = gemmery.from_pretrained(tmp_path, weights="int4", skip=["q_proj", "*mlp"])
    assert quantized_names(loaded) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    with pytest.raises(ValueError, match="already quantized to int4 with other groups"):
        gemmery.accelerate(loaded, weights="int4", group_size=32, skip="*mlp")


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a device to offload from")
@pytest.mark.parametrize("saved", ["plain", "quantized"])
def test_a_model_is_loaded_with_a_layer_on_the_cpu(saved, tmp_path):
    model = model_of("mixtral", num_hidden_layers=2)
    model.save_pretrained(tmp_path / "plain")
    gemmery.accelerate(model, weights="float8").save_pretrained(tmp_path / "quantized")
    names = "lm_head", *(f"model.{x}" for x in ("embed_tokens", "layers.0", "norm", "rotary_emb"))
    places = dict.fromkeys(names, DEVICE) | {"model.layers.1": "cpu"}
    loaded = gemmery.from_pretrained(tmp_path / saved, weights="float8", device_map=places)
    assert_near(logits(loaded), logits(model), ROUNDING)
    assert all(x.is_meta for x in loaded.model.layers[1].parameters())
    loaded.save_pretrained(tmp_path / "again")
    assert_near(
        logits(gemmery.from_pretrained(tmp_path / "again", device_map=DEVICE)), logits(model), ROUNDING
    )


def test_quantized_blocks_that_the_model_lacks_are_passed_over(tmp_path):
    rewrite_checkpoint(model_of("llama", num_hidden_layers=2), tmp_path, GPTQ, as_gptq)
    assert len(gemmery.from_pretrained(tmp_path, num_hidden_layers=1).model.layers) == 1


def test_a_weight_that_its_parent_multiplies_stays_quantized(tmp_path):
    model = model_of("mamba", time_step_rank=16)
    rewrite_checkpoint(model, tmp_path, GPTQ, as_gptq)
    loaded = gemmery.from_pretrained(tmp_path, device_map=DEVICE)
    assert {"in_proj", "dt_proj"} <= quantized_names(loaded)
    assert relative_error(logits(loaded), logits(model)) <= 0.35


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp.down_proj", "lm_head"])
def test_a_model_that_is_quantized_in_part_is_saved_over_its_original(part, tmp_path):
    model = model_of("llama")
    model.save_pretrained(tmp_path)
    gemmery.accelerate(model.get_submodule(part), weights="int4")
    model.save_pretrained(tmp_path)
    assert model.config is model.model.config
    loaded = gemmery.from_pretrained(tmp_path, device_map=DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_near(logits(loaded), logits(model), ROUNDING)


def test_the_backbone_of_a_quantized_model_is_saved_under_its_own_names(tmp_path):
    model = model_of("llama")
    gemmery.accelerate(model.model.layers[0].mlp, weights="int8")
    model.model.save_pretrained(tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == [f"layers.0.self_attn.{x}_proj" for x in "koqv"]


WIDE = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128, "head_dim": 64}


@pytest.mark.parametrize(
    ("kind", "schemes", "settings", "refusal"),
    [
        *(("llama", {"": scheme}, {}, None) for scheme in ("int4", "int8", "float8", "mxfp4", "nvfp4")),
        ("llama", {"": "float8"}, {"intermediate_size": 160}, None),
        ("mixtral", {"": "mxfp4"}, {}, None),
        ("mixtral", {"": "float8"}, WIDE, None),
        ("mixtral", {"model.layers.0.mlp": "int8", "model.layers.0.self_attn": "int4"}, {}, None),
        ("qwen3_moe", {"": "int8"}, {}, None),
        ("hrm_text", {"": "int8"}, {"num_key_value_heads": 2}, None),
        ("qwen3_moe", {"": "nvfp4"}, {}, "nvfp4 experts"),
        ("qwen3_moe", {"model.layers.0.self_attn": "int8"}, {}, "mixed experts"),
        ("gpt_oss", {"": "mxfp4"}, {}, "these experts"),
        ("llama4_text", {"": "int8"}, {"intermediate_size_mlp": 32}, "these experts"),
        ("gpt2", {"": "float8"}, {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 40}, "Conv1D"),
        ("llama", {"": "int4"}, {"intermediate_size": 140}, "uneven groups"),
    ],
)
def test_transformers_loads_a_saved_model_rightly_or_raises(kind, schemes, settings, refusal, tmp_path):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("needs a later Transformers")
    model = model_of(kind, **settings)
    for part, scheme in schemes.items():
        gemmery.accelerate(model.get_submodule(part), weights=scheme)
    for original in (True, False):
        model.save_pretrained(tmp_path / str(original), save_original_format=original)
        loaded = gemmery.from_pretrained(tmp_path / str(original), device_map=DEVICE)
        assert_near(logits(loaded), logits(model), ROUNDING)
    pytest.importorskip("compressed_tensors")
    # Transformers 5.17 does not cast a tensor that it renames, so float32 scales give it a float32 weight.
    uncast = kind == "hrm_text" and not hasattr(hf.quantizers.HfQuantizer, "get_new_dtype")
    for original in (True, False):
        outcome = pytest.raises(ValueError, match=refusal) if refusal else contextlib.nullcontext()
        with pytest.raises(RuntimeError, match="same dtype") if uncast and original else outcome:
            loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / str(original), device_map=DEVICE)
            assert_near(logits(loaded), logits(model), 0.15)


def test_what_servers_need_of_a_saved_model():
    model = model_of("llama")
    model.model.layers[0].self_attn.v_proj.weight.data /= 8
    original = model.model.layers[0].self_attn.v_proj.weight.float()
    state = gemmery.accelerate(model, weights="nvfp4").model.layers[0].state_dict()
    for names in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({state[f"{x}_proj.weight_global_scale"].item() for x in names}) == 1
    assert relative_error(model.model.layers[0].self_attn.v_proj.weight.dequantize(), original) <= 0.12
    model = gemmery.accelerate(model_of("mixtral"), weights="int8")
    assert model.config.quantization_config["format"] == "pack-quantized"
    assert "model.layers.0.block_sparse_moe.gate" in model.config.quantization_config["ignore"]


@pytest.mark.parametrize("scheme", ["int4", "int8", "float8", "mxfp4", "nvfp4"])
def test_a_state_dict_is_copied_into_the_same_memory(scheme):
    """int4's groups of 128 are written as groups of 64 here."""
    source, target = (gemmery.accelerate(model_of("mixtral", hidden_size=192), weights=scheme) for _ in "st")
    before = stored_tensors(target)
    target.load_state_dict(source.state_dict())
    assert all(old is new for old, new in zip(before, stored_tensors(target), strict=True))
    assert torch.equal(logits(target), logits(source))


def test_a_state_dict_of_another_scheme_must_be_assigned():
    source, target = (gemmery.accelerate(nn.Linear(32, 32), weights=x) for x in ("int4", "int8"))
    with pytest.raises(ValueError, match="assign=True"):
        target.load_state_dict(source.state_dict())
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.parametrize(
    ("kind", "weights", "group_size", "activations"),
    [("mixtral", "float8", -1, "float8"), ("llama", "int4", 32, "float8"), ("llama", "int8", None, "int8")],
)
def test_a_saved_model_keeps_each_layers_activations(kind, weights, group_size, activations, tmp_path):
    model, settings = model_of(kind), {"weights": weights, "group_size": group_size}
    gemmery.accelerate(model, **settings, activations=activations, skip=["*.o_proj"])
    gemmery.accelerate(model, **settings).save_pretrained(tmp_path)
    loaded = gemmery.from_pretrained(tmp_path, device_map=DEVICE)
    attention = loaded.model.layers[0].self_attn
    assert (attention.q_proj.weight.activations, attention.o_proj.weight.activations) == (activations, None)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_second_call_adds_to_the_first_or_is_refused():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    gemmery.accelerate(model[1], weights="float8")
    with pytest.raises(ValueError, match="1 is already quantized to float8"):
        gemmery.accelerate(model, weights="int4")
    assert type(model[0]) is nn.Linear
    gemmery.accelerate(model, weights="float8", activations="float8")
    gemmery.accelerate(model, weights="float8")
    assert [x.weight.activations for x in model] == ["float8", "float8"]


def test_nothing_changes_if_a_weight_cannot_be_quantized():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(DEVICE)
    model[1].weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match=r"1\.weight has values that are not finite"):
        gemmery.accelerate(model, weights="int4")
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match="needs 'int8' weights"):
        gemmery.accelerate(model, weights="int4", activations="int8")


def dequantized(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name, weight in weights_of(module).items():
            setattr(module, name, nn.Parameter(weight.dequantize()))
    return twin


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        (hf.MambaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=40), "dt_proj"),  # multiplies by it
        (
            hf.RwkvConfig(hidden_size=32, num_hidden_layers=2, vocab_size=40, rescale_every=1),
            "output",
        ),  # halves it
    ],
    ids=["mamba", "rwkv"],
)
def test_a_model_may_use_a_layers_weight_itself(config, layer):
    model = gemmery.accelerate(hf.AutoModelForCausalLM.from_config(config).to(DEVICE).eval(), weights="int4")
    twin = dequantized(model)
    assert layer in quantized_names(model) and not quantized_names(twin)
    assert_near(logits(model), logits(twin), 1e-4)


@pytest.mark.parametrize(
    ("kind", "scheme", "adapter", "safe"),
    [
        ("llama", "int4", {"target_modules": ["v_proj"]}, False),
        ("llama", "nvfp4", {"target_modules": ["v_proj"], "use_dora": True}, True),
        ("gpt2", "float8", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, False),
        ("mixtral", "int8", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, True),
        ("gpt_oss", "mxfp4", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, False),
    ],
)
def test_an_adapter_trains_and_is_merged_and_saved(kind, scheme, adapter, safe, tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 40} if kind == "gpt2" else {}
    base = gemmery.accelerate(model_of(kind, **sizes), weights=scheme)
    names, tokens, gradients = quantized_names(base), torch.arange(1, 7, device=DEVICE)[None], []
    for each in (dequantized(base), base):
        torch.manual_seed(1)
        model = peft.get_peft_model(each, peft.LoraConfig(**adapter)).eval()
        for x in (x for name, x in model.named_parameters() if "lora_B" in name):
            nn.init.normal_(x, std=0.3)
        trained = [x for x in model.parameters() if x.requires_grad]
        gradients.append(torch.autograd.grad(model(tokens, labels=tokens).loss, trained))
    assert all(relative_error(ours, plain) <= 0.05 for plain, ours in zip(*gradients, strict=True))
    with model.disable_adapter():
        before = logits(model)
    adapted, merged = logits(model), model.merge_and_unload(safe_merge=safe)
    assert quantized_names(merged) == names
    assert relative_error(logits(merged), adapted) <= 0.4 * relative_error(before, adapted)
    merged.save_pretrained(tmp_path)
    assert_near(logits(gemmery.from_pretrained(tmp_path, device_map=DEVICE)), logits(merged), ROUNDING)


def test_nvfp4_layers_share_their_global_scale_again_when_saved(tmp_path):
    model = gemmery.accelerate(model_of("llama"), weights="nvfp4")
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data += 5 * attention.v_proj.weight
    assert attention.v_proj.weight.scales_n > attention.q_proj.weight.scales_n
    expected = logits(model)
    model.save_pretrained(tmp_path)
    saved = files.load_file(tmp_path / "model.safetensors")
    assert len({saved[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"].item() for x in "qkv"}) == 1
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_tools_count_a_models_flops_and_bytes(implementation, monkeypatch):
    model = model_of("mixtral", hidden_size=128, intermediate_size=128, num_key_value_heads=2)
    model.set_experts_implementation(implementation)
    twin, counts = dequantized(gemmery.accelerate(model, weights="int4")), []
    monkeypatch.setattr("gemmery.ops.quantized.tensor._on_values", None)
    for each in (model, gemmery.accelerate(twin)):
        with FlopCounterMode(display=False) as counter:
            found = logits(each)
        counts.append(counter.get_total_flops())
        assert_near(found, logits(model), 0.1)
    assert counts[0] == counts[1] > 0
    assert model.get_memory_footprint() < 0.35 * twin.get_memory_footprint()


def test_casts_state_and_undo_leave_the_codes_alone():
    first, second = (
        gemmery.accelerate(gemmery.nn.GatedMLP(64, 32, device=DEVICE, dtype=BF16), weights="float8")
        for _ in range(2)
    )
    second.load_state_dict(first.state_dict())
    values = first.up_proj.weight.dequantize(torch.float32)
    assert second.half().up_proj.weight.dtype == torch.float16
    with pytest.warns(UserWarning, match="cannot bring back the weights of 3"):
        gemmery.accelerate(second, undo=True)
    assert torch.equal(second.up_proj.weight.dequantize(torch.float32), values)
    with pytest.raises(RuntimeError, match="Missing key"):
        second.load_state_dict({})


def test_transformers_float8_layer_is_taken_over():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    weight, layer = gemmery.quantize(random(130, 256, dtype=BF16), "float8"), FP8Linear(256, 130, (128, 128))
    layer.weight.data, layer.weight_scale_inv.data = weight.codes, weight.scales
    x = random(3, 256, dtype=BF16)
    assert torch.equal(gemmery.accelerate(layer)(x), gemmery.linear(x, weight))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_quantized_experts_are_one_call_with_their_gate(kind):
    module = model_of(kind, swiglu_limit=0.5).model.layers[0].mlp.experts
    module.limit = 0.5
    twin = copy.deepcopy(module)
    gemmery.accelerate(module, weights="mxfp4")
    twin.load_state_dict({name: x + 0 for name, x in module.named_parameters()})
    chosen = torch.tensor([[0, 2], [1, 0], [2, 1]], device=DEVICE)
    inputs = random(3, 64, dtype=BF16), chosen, random(3, 2, dtype=BF16)
    with gemmery.options(backend="own"), gemmery.record() as workload:
        assert_near(module(*inputs), twin(*inputs), 0.05)
    assert workload.rows[0].product.op == "quantized_moe"
    graphs = []
    compiled = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    assert_near(compiled(*inputs), twin(*inputs), 0.05)
    assert "quantized_moe" in graphs[0].code


def test_gradients_pass_through_quantized_experts():
    weights = [gemmery.quantize(random(3, n, 64, dtype=BF16) / 8, "int4") for n in (128, 64)]
    x, scale, bias = (random(*shape, dtype=BF16).requires_grad_() for shape in ((5, 64), (5, 2), (3, 64)))
    chosen = torch.randint(-1, 4, (5, 2), device=DEVICE)
    ours, plain = (
        torch.autograd.grad(
            gemmery.moe(x, *w, chosen, scale, down_bias=bias).square().sum(), (x, scale, bias)
        )
        for w in (weights, [w.dequantize() for w in weights])
    )
    assert_near(ours, plain, 0.1)
    with pytest.raises(ValueError, match="must have the shape"):
        gemmery.moe(x, weights[1], weights[1], chosen, scale)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, n, bias=n > 16) for n in (32, 16, 16))
        self.mlp = gemmery.nn.GatedMLP(64, 32)

    def forward(self, x):
        return self.mlp(torch.cat((self.q(x), self.k(x), self.v(x)), -1))


def test_the_compilers_pass_merges_layers_with_one_input():
    block, x, calls = (
        gemmery.accelerate(Block().to(DEVICE, BF16), weights="int4"),
        random(2, 3, 64, dtype=BF16),
        [],
    )

    def rewritten(module, _):
        rewriting.rewrite(module.graph)
        module.recompile()
        calls.extend(
            x.args[-5] for x in module.graph.nodes if x.target is torch.ops.gemmery.quantized.default
        )
        return module

    with torch.no_grad():
        y = torch.compile(block, fullgraph=True, backend=aot_autograd(fw_compiler=rewritten))(x)
        assert_near(y, block(x), 0.05)
    assert calls == ["quantized_multi_linear", "quantized_gated_linear", "quantized_linear"]
