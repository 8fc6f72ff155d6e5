import importlib.util
import json
from collections import Counter

import pytest
import torch
from helpers import following

import gemmery
from gemmery.planner import VENDOR, Plan
from gemmery.workloads import decoder, models
from gemmery.workloads.reading import read

transformers = pytest.importorskip("transformers")


@pytest.fixture
def reading(tmp_path):
    def run(config, *args, **kwargs):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read(tmp_path, *args, **kwargs)

    return run


@pytest.fixture
def no_transformers(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *args: None if name == "transformers" else find(name, *args)
    )


def counts(workload):
    return {str(row.product): row.calls for row in workload.rows}


SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 3),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **{"intermediate_size": 40, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 56},
    **{"vocab_size": 100, "pad_token_id": 0, "mlp_only_layers": [0]},
}


def small(kind, **changes):
    usual = transformers.AutoConfig.for_model(kind).to_dict()
    return transformers.AutoConfig.for_model(kind, **{x: SMALL[x] for x in SMALL if x in usual} | changes)


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gemma3_text", "phi3", "mixtral", "qwen2_moe", "deepseek_v3", "arcee", "helium"]
)
def test_both_readers_give_what_the_accelerated_model_runs(kind, tmp_path, monkeypatch):
    config = small(
        kind, **{"deepseek_v3": {"num_key_value_heads": 4}, "helium": {"head_dim": 16}}.get(kind, {})
    )
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config)
    gemmery.accelerate(model.eval())
    with following(Plan(VENDOR, "")), torch.no_grad(), gemmery.record() as ran:
        model(torch.randint(1, 99, (1, 5)))
    # Attention's products have a batch, and the rotary embedding's a depth of 1.
    weights = {str(p): calls for p, calls, _ in ran.rows if p.kind == "grouped" or (p.batch == 1 and p.k > 1)}
    for p, calls, _ in (row for row in ran.rows if row.product.kind == "moe"):  # each token has every expert
        up = p._replace(kind="grouped", n=2 * p.n, epilogue=(), details=None, strides=None)
        weights |= {str(up): calls, str(up._replace(n=p.k, k=p.n)): calls}
    assert counts(read(tmp_path, 5, "fp32")) == weights

    merged = counts(read(tmp_path, 5, merge=True))
    monkeypatch.setattr(decoder.Decoder, "forward", lambda *_: int("so ask Transformers"))
    assert counts(read(tmp_path, 5, "fp32")) == weights and counts(read(tmp_path, 5, merge=True)) == merged


ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
BERT = ENCODER | {"model_type": "bert", "vocab_size": 50, "max_position_embeddings": 6}
T5 = {
    "model_type": "t5",
    "d_model": 16,
    "d_kv": 8,
    "num_heads": 2,
    "d_ff": 24,
    "num_layers": 1,
    "vocab_size": 50,
}
VIT = ENCODER | {"model_type": "vit", "image_size": 8, "patch_size": 4}
MAMBA = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1, "state_size": 3, "vocab_size": 50}


@pytest.mark.parametrize(
    "config, name, tokens, sizes",
    [
        (BERT, "BertModel", 12, {(12, 16, 16): 8, (12, 24, 16): 2, (12, 16, 24): 2, (2, 16, 16): 1}),
        (
            T5,
            "T5ForConditionalGeneration",
            7,
            {(7, 16, 16): 12, (7, 24, 16): 2, (7, 16, 24): 2, (7, 50, 16): 1},
        ),
        (
            VIT,
            "ViTForImageClassification",
            16,
            {(15, 16, 16): 8, (15, 24, 16): 2, (15, 16, 24): 2, (3, 2, 16): 1},
        ),
    ],
    ids=["encoder", "encoder-decoder", "vision"],
)
def test_other_architectures(config, name, tokens, sizes, reading):
    found = Counter()
    for product, calls, _ in reading(config | {"architectures": [name]}, tokens).rows:
        found[product.m, product.n, product.k] += calls
    assert found == sizes


def test_a_recurrent_model_takes_many_tokens_in_short_sequences(reading, monkeypatch):
    monkeypatch.setattr("gemmery.workloads.architecture._MANY_OPERATORS", 100)
    weights = 16 * 64 + 32 * (1 + 2 * 3) + 1 * 32 + 32 * 16 + 16 * 50
    assert reading(MAMBA, 100_000).flops == 2 * 100_000 * weights


def test_experts_that_are_called_one_by_one_are_grouped(reading):
    config = {"model_type": "jetmoe", "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 24}
    found = counts(reading(config | {"num_local_experts": 4, "num_experts_per_tok": 2, "vocab_size": 50}, 6))
    assert found["4x3x48x16 bfloat16 nt grouped"] == found["4x3x16x24 bfloat16 nt grouped"] == 1


def test_llama_4s_experts_get_their_own_tokens_from_both_readers(reading):
    config = small("llama4_text", num_experts_per_tok=1, intermediate_size_mlp=32).to_dict()
    built_in, asked = (
        reading(config | {"architectures": [f"Llama4{x}"]}, 6) for x in ("ForCausalLM", "TextModel")
    )
    assert built_in.flops - asked.flops == 2 * 6 * 100 * 64  # the head


def test_a_sentence_encoder_has_no_head_whatever_its_class(reading, tmp_path):
    config = BERT | {"architectures": ["BertForMaskedLM"]}
    assert any(row.product.n == 50 for row in reading(config, 4).rows)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert not any(row.product.n == 50 for row in reading(config, 4).rows)


def test_a_repositorys_code_is_never_run_and_the_guess_is_marked(reading, tmp_path, command):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = SMALL | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    own |= {"architectures": ["OwnForCausalLM"], "_attn_implementation": "someone/kernel"}
    for kind in ("arcee", "own"):
        assert reading(own | {"model_type": kind}, 3).as_json()["guess"] is True
    assert "(a guess)" in command("workload", tmp_path, "--tokens", 3)[1] and not (tmp_path / "ran").exists()


def test_without_transformers_known_types_are_exact_and_others_a_guess(reading, no_transformers):
    assert not reading(SMALL | {"model_type": "qwen2"}, 3).guess
    found = reading(BERT | {"architectures": ["BertModel"]}, 3)
    assert (
        found.guess
        and "gemmery[transformers]" in found.notes[0]
        and all(x.product.n != 50 for x in found.rows)
    )
    with pytest.raises(ValueError, match=r"not a plain stack.*Transformers is not installed"):
        reading(MAMBA, 3)


@pytest.mark.parametrize(
    "name, config, library",
    [
        (
            "config.json",
            {"_class_name": "PixArt", "_diffusers_version": "0.30", "num_layers": 2},
            "diffusers",
        ),
        ("model_index.json", {"_class_name": "FluxPipeline", "_diffusers_version": "0.30"}, "diffusers"),
        ("config.json", {"architecture": "resnet50", "num_features": 2048}, "timm"),
    ],
)
def test_another_librarys_configuration_is_named(name, config, library, tmp_path):
    (tmp_path / name).write_text(json.dumps(config))
    for reader in read, models.merged_rows:
        with pytest.raises(ValueError, match=f"it is a {library} configuration.*gemmery.record"):
            reader(str(tmp_path), 4)


EXPERTS = SMALL | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [],
    "first_k_dense_replace": 0,
    "shared_expert_intermediate_size": 0,
}


@pytest.mark.parametrize("tokens, groups", [(1, {1: 2}), (4, {1: 8}), (9, {3: 2, 2: 6})])
def test_tokens_spread_evenly_over_experts(tokens, groups, reading):
    found = [row for row in reading(EXPERTS, tokens).rows if row.name == "expert down"]
    assert {row.product.m: row.product.batch for row in found} == groups
    assert {(row.product.op, row.calls) for row in found} == {("grouped_mm", 2)}


def tensors(bits, kind, **more):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, **more}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


ALL = "qkv, attention out, expert gate and up, expert down"


@pytest.mark.parametrize(
    "settings, scheme, names",
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("float8", (128, 128)), ALL),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": 64, "lm_head": True},
            ("int4", (1, 64)),
            f"{ALL}, head",
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*experts.*": {}}},
            ("int8", None),
            "qkv, attention out",
        ),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["gate"]},
            ("int4", (1, 128)),
            ALL,
        ),
        ({"quant_method": "mxfp4"}, ("mxfp4", (1, 32)), "expert gate and up, expert down"),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            ("nf4", (1, 64)),
            ALL,
        ),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, ("int8", None), ALL),
        (
            {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]},
            ("nvfp4", (1, 16)),
            "expert gate and up, expert down",
        ),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
            ("mxfp4", (1, 32)),
            ALL,
        ),
        (tensors(8, "float", strategy="channel"), ("float8", None), f"{ALL}, head"),
        (
            tensors(4, "int", group_size=32) | {"ignore": ["lm_head", "re:.*o_proj$"]},
            ("int4", (1, 32)),
            "qkv, expert gate and up, expert down",
        ),
        ({"quant_method": "novel"}, ("novel", None), ALL),
    ],
)
def test_quantized_weights_have_their_scheme(settings, scheme, names, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS | {"quantization_config": settings}))
    found = {
        x.name: (x.product.weights, x.product.scale_block) for x in models.merged_rows(str(tmp_path), 4)[0]
    }
    assert {name: x for name, x in found.items() if x[0]} == dict.fromkeys(names.split(", "), scheme)
    assert not any(row.product.weights for row in read(tmp_path, 4, "fp16").rows)


def test_one_blocks_exemption_leaves_the_others_quantized(reading):
    settings = {"quant_method": "fp8", "ignored_layers": ["language_model.model.layers.1.self_attn.q_proj"]}
    found = reading(EXPERTS | {"quantization_config": settings}, 4).rows
    assert {row.product.weights for row in found if "q" in row.name.split(", ")} == {None, "float8"}


@pytest.mark.parametrize(
    "kind",
    "deepseek_v3 phi3 gpt2 gptj gpt_neox bloom falcon mpt opt phi starcoder2 roberta nemotron_h".split(),  # noqa: SIM905
)
def test_layers_are_exempted_by_their_names_in_the_checkpoint(kind, tmp_path):
    changes = {
        "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 2},
        "nemotron_h": {"layers_block_type": ["attention", "mlp"]},
        "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2},
    }
    config = small(kind, **changes.get(kind, {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    stored = transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())
    names = [key.removesuffix(".weight") for key, x in stored.items() if x.ndim == 2]
    for exempt, schemes in ([], {"nvfp4", None}), (names, {None}):
        # As patterns, they must match a whole path.
        config.quantization_config = {"quant_algo": "NVFP4", "ignore": [f"re:{name}$" for name in exempt]}
        config.save_pretrained(tmp_path)
        for merge in (False, True):
            rows = read(tmp_path, 4, merge=merge).rows
            assert {row.product.weights for row in rows if "embedding" not in row.name} == schemes


def test_tune_and_bench_time_groups_and_say_what_stands_in(reading, tmp_path, command):
    workload = reading(EXPERTS | {"quantization_config": {"quant_method": "novel"}}, 4)
    timed, said = workload.timeable(), "novel weights are timed with unquantized ones"
    assert timed.flops == workload.flops and not any(row.product.weights for row in timed.rows)
    assert said in timed.notes[-1] and any(row.product.weights for row in workload.rows)
    _, out, _ = command(
        "bench", "--model", tmp_path, "--tokens", 4, "--device", "cpu", "--iters", 2, "--json"
    )
    rows = {(row["name"], row["op"], row["batch"], row["m"]) for row in json.loads(out)["rows"]}
    assert ("expert down", "grouped_mm", 8, 1) in rows and said in out


def test_what_a_configuration_leaves_out_is_its_types_default(reading):
    found = reading(ENCODER | {"model_type": "qwen3", "num_key_value_heads": 1, "vocab_size": 50}, 3)
    assert counts(found)["3x256x16 bfloat16 nt"] == 2  # two heads of 128


def test_a_scheme_that_gemmery_has_is_timed_as_it_is(reading):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    timed = reading(EXPERTS | {"quantization_config": settings}, 4).timeable()
    assert counts(timed)["4x64x64 bfloat16 nt int4 weights 1x32"] == 4 and "dequantizing" in " ".join(
        timed.notes
    )


def test_a_nested_configuration_has_its_types_defaults_and_its_parents_format(reading):
    found = reading(
        {"torch_dtype": "float16", "vision_config": {}, "text_config": {"model_type": "llama"}}, "2:3"
    )
    assert counts(found)["2x4096x11008 float16 nt"] == 96 and "Only the language model" in found.notes[0]


@pytest.mark.parametrize(
    "config, tokens, message",
    [
        ({"model_type": "novel", "is_encoder_decoder": True}, 1, "gemmery.record"),
        (SMALL | {"mamba_d_state": 16}, 1, "gemmery.record"),
        ({"hidden_size": 8}, 1, "has no num_hidden_layers"),
        (SMALL | {"hidden_size": -1}, 1, "hidden_size must be a whole number"),
        (VIT | {"hidden_size": -2}, 1, "cannot run it"),
        (VIT | {"num_hidden_layers": 10**9}, 1, "more than 10,000 layers"),
        (EXPERTS | {"quantization_config": {"ignore": ["re:("]}}, 1, "quantization_config is not understood"),
        (SMALL, "0", "bad tokens"),
    ],
)
def test_an_unsound_model_is_refused(config, tokens, message, reading):
    with pytest.raises(ValueError, match=message):
        reading(config, tokens)
