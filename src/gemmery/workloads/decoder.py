"""The built-in reader: a stack of attention and MLP layers, worked out from its configuration's sizes."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gemmery.ops.product import Product, is_whole
from gemmery.values.activations import ACTIVATIONS
from gemmery.workloads import sources
from gemmery.workloads.layer import Layer, Role
from gemmery.workloads.workload import ASSUMED_DTYPE, brief, spread

# The keys under which configurations give each fact.
_KEYS = {
    "hidden": "hidden_size n_embd d_model n_embed",
    "layers": "num_hidden_layers n_layer n_layers num_layers",
    "heads": "num_attention_heads n_head n_heads num_heads",
    "intermediate": "intermediate_size n_inner ffn_dim ffn_hidden_size",
    "activation": "hidden_activation hidden_act activation_function activation",
    "experts": "num_experts num_local_experts n_routed_experts moe_num_experts",
    "chosen": "num_experts_per_tok experts_per_token moe_k",
    "expert_width": "moe_intermediate_size intermediate_size",
    "shared_experts": "n_shared_experts moe_num_shared_experts num_shared_experts",
    "dense_layers": "first_k_dense_replace moe_layer_start_index",
    "qkv_bias": "qkv_bias use_qkv_bias",
    "bias": "use_bias enable_bias bias",
}
TEXT_ONLY = "Only the language model is read, without the encoders of images or sound."
NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_ACTIVATIONS = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_NOT_ATTENTION = re.compile(
    "mamba|ssm_|state_size|linear_(num|key|attn|conv)|hybrid_|conv_L_cache|block_configs"
)


# Where each weight lies in a block, by the last words of its name.
_PATHS = {
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    "q down": "self_attn.q_a_proj",
    "kv down": "self_attn.kv_a_proj_with_mqa",
    "kv up": "self_attn.kv_b_proj",
    "attention out": "self_attn.o_proj",
    "router": "mlp.gate",
    "shared router": "mlp.shared_expert_gate",
    **{
        prefix + name: f"mlp.{module}{name.split()[0]}_proj"
        for prefix, module in (("", ""), ("expert ", "experts."), ("shared ", "shared_experts."))
        for name in ("gate", "up", "gate and up", "down")
    },
}
_HEADED = re.compile(r"(.*)(ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration)")


class _Weight(NamedTuple):
    name: str
    n: int
    k: int
    layers: Sequence[int]  # the blocks that have it
    epilogue: tuple[str, ...] = ()
    gated: bool = False
    routed: bool = False  # there is one for each expert

    @property
    def role(self) -> Role:
        if self.name.endswith("router"):
            return "router"
        return "experts" if self.routed else "head" if self.name == "head" else "linear"


def nested(config: sources.Config) -> list[sources.Config]:
    """A configuration, and those within it that lead to its language model."""
    inner = next((config[key] for key in NESTS if isinstance(config.get(key), dict)), None)
    return [config] if inner is None else [config, *nested(inner)]


def is_config(document: dict[str, Any]) -> bool:
    """Raises ValueError for another library's."""
    sources.refuse_other_libraries(document)
    return not document.keys().isdisjoint(("model_type", *_KEYS["hidden"].split(), *NESTS))


def traits_of(config: sources.Config) -> list[dict[str, Any]]:
    """Its type's entries in models.toml."""
    return [x for x in sources.data()["architectures"] if config.get("model_type") in x["types"].split()]


def letters(name: str) -> str:
    """What a model type and the name of its class have in common."""
    return re.sub(r"_text$|[\W_]", "", name.lower())


class Decoder:
    """A configuration's language model, with what its architecture takes for granted."""

    def __init__(self, config: sources.Config) -> None:
        *outer, inner = nested(config)
        self.type = str(inner.get("model_type") or "")
        traits = traits_of(inner)
        self.traits = {key: value for x in traits for key, value in x.items()}
        vocabulary = {key: value for x in outer for key, value in x.items() if key == "vocab_size" and value}
        self.values = self.traits.get("defaults", {}) | vocabulary | inner
        self.values |= {key: value for key, value in vocabulary.items() if self.values[key] is None}
        has_encoder = any(x.get("is_encoder_decoder") for x in (config, inner))
        if has_encoder or any(_NOT_ATTENTION.match(key) and inner[key] for key in inner):
            name = brief(self.type) or "this model"
            raise ValueError(f"{name} is not a plain stack of attention and MLP layers")
        self.hidden, self.layers = self.size("hidden"), self.size("layers")
        self.joined: set[str] = set()  # of "qkv" and "gate"

        classes = config.get("architectures")
        headed = _HEADED.fullmatch(str(classes[0])) if classes and isinstance(classes, list) else None
        self.has_head = bool(headed or not classes) and not config.get(sources.POOLED)
        types = {letters(str(x.get("model_type"))) for x in (*outer, inner)}
        usual_class = self.has_head and (not headed or letters(headed[1]) in types)
        needed = (_KEYS.get(fact, fact).split() for x in traits for fact in x.get("needs", "").split())
        # Whether models.toml describes what Transformers would build.
        self.is_exact = bool(traits) and usual_class and not any(map(inner.keys().isdisjoint, needed))

    def _key(self, fact: str) -> str:
        keys = _KEYS.get(fact, fact).split()
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def get(self, fact: str) -> Any:
        return self.values.get(self._key(fact))

    def size(self, fact: str, default: int | None = None) -> int:
        value = self.get(fact)
        if value is None and default is None:
            raise ValueError(f"the configuration has no {self._key(fact)}")
        if isinstance(value, (float, str)) and re.fullmatch(r"[0-9]{1,15}(\.0+)?", str(value)):
            value = int(float(value))
        if value is not None and not is_whole(value, 0 if default == 0 else 1):
            raise ValueError(
                f"{self._key(fact)} must be a whole number above 0, not {brief(repr(value), 40)}"
            )
        return value or default or 0

    def bias(self, part: str) -> tuple[str, ...]:
        """Of "qkv", "out", "mlp", "router" or "head"."""
        as_qkv = ("attention_bias",) if self.traits.get("out_follows_qkv", True) else ()
        switches = {
            "qkv": ("qkv_bias", "attention_bias", "bias"),
            "out": ("attention_out_bias", *as_qkv, "bias"),
            "mlp": ("mlp_bias", "bias"),
        }
        said = (value for key in switches.get(part, ()) if (value := self.get(key)) is not None)
        return ("bias",) * bool(next(said, part in self.traits.get("biased", "").split()))

    def attention(self) -> Iterator[_Weight]:
        hidden, layers, heads = self.hidden, range(self.layers), self.size("heads")
        if rank := self.size("kv_lora_rank", 0):  # latent attention, as in DeepSeek
            plain, rotary, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
            if q_rank := self.size("q_lora_rank", 0):
                yield _Weight("q down", q_rank, hidden, layers)
            yield _Weight("q", heads * (plain + rotary), q_rank or hidden, layers)
            yield _Weight("kv down", rank + rotary, hidden, layers)
            yield _Weight("kv up", heads * (plain + value), rank, layers)
            yield _Weight("attention out", hidden, heads * value, layers)
            return
        width = self.size("head_dim", hidden // heads)
        if self.get("new_decoder_architecture"):  # Falcon
            groups = self.size("num_kv_heads", heads)
        else:
            groups = 1 if self.get("multi_query") else self.size("num_key_value_heads", heads)
        parts = {"q": heads * width, "k": groups * width, "v": groups * width}
        for name, n in ({"qkv": sum(parts.values())} if "qkv" in self.joined else parts).items():
            yield _Weight(name, n, hidden, layers, self.bias("qkv"))
        yield _Weight("attention out", hidden, heads * width, layers, self.bias("out"))

    def mlp(self, prefix: str, width: int, layers: Sequence[int], routed: bool = False) -> Iterator[_Weight]:
        """With the fusions that `accelerate` makes."""
        name = str(self.get("activation") or "silu").strip().lower()
        name = _ACTIVATIONS.get(name, name)
        fused = (name,) * (name in ACTIVATIONS and self.traits.get("fuses", True))
        bias, weight = self.bias("mlp"), functools.partial(_Weight, layers=layers, routed=routed)
        if not self.traits.get("gated", True):
            yield weight(f"{prefix}up", width, self.hidden, epilogue=bias + fused)
        elif routed or "gate" in self.joined:
            yield weight(f"{prefix}gate and up", 2 * width, self.hidden, epilogue=bias)
        elif fused and not bias:
            yield weight(f"{prefix}gate and up", width, self.hidden, epilogue=fused, gated=True)
        else:
            yield from (weight(prefix + part, width, self.hidden, epilogue=bias) for part in ("gate", "up"))
        yield weight(f"{prefix}down", self.hidden, width, epilogue=bias)

    def sparse_layers(self) -> list[int]:
        """Those that have experts."""
        if not self.size("experts", 0):
            return []
        listed, dense = self.get("moe_layers"), self.get("mlp_only_layers")
        if isinstance(listed, list):
            return [i for i in range(self.layers) if i in listed]
        step = self.size("decoder_sparse_step", self.size("interleave_moe_layer_step", 1))
        every, dense = self.size("moe_layer_freq", 1), dense if isinstance(dense, list) else []
        layers = {*range(self.size("dense_layers", 0), self.layers)} - {*filter(is_whole, dense)}
        return [i for i in sorted(layers) if (i + 1) % step == 0 and i % every == 0]

    def weights(self) -> Iterator[_Weight]:
        hidden, sparse = self.hidden, self.sparse_layers()
        yield from self.attention()
        if dense := sorted({*range(self.layers)} - {*sparse}):
            usual = None if self.traits.get("gated", True) else self.size("expansion_ratio", 4) * hidden
            width = self.size("intermediate_size_mlp", 0) or self.size("intermediate", usual)
            yield from self.mlp("", width, dense)
        if sparse:
            width = self.size("expert_width")
            yield _Weight("router", self.size("experts"), hidden, sparse, self.bias("router"))
            yield from self.mlp("expert ", width, sparse, routed=True)
            if shared := self.size("shared_expert_intermediate_size", 0):
                yield _Weight("shared router", 1, hidden, sparse)
            if shared := shared or self.size("shared_experts", 0) * width:
                yield from self.mlp("shared ", shared, sparse)
        if (embedding := self.size("word_embed_proj_dim", hidden)) != hidden:  # OPT
            yield _Weight("embedding in", hidden, embedding, [0])
            yield _Weight("embedding out", embedding, hidden, [0])
        if not self.has_head:
            return
        if epilogue := self.traits.get("transform"):
            yield _Weight("head transform", hidden, hidden, [0], tuple(epilogue.split()))
        yield _Weight("head", self.size("vocab_size"), embedding, [0], self.bias("head"))

    def forward(self, tokens: int, merge: bool) -> list[Layer]:
        """As Transformers runs it under `accelerate`, or with `merge` as inference engines do."""
        self.joined = {"qkv", "gate"} if merge else set(self.traits.get("joined", "").split())
        paths = _PATHS | self.traits.get("paths", {})
        if self.get("kv_lora_rank") and self.get("q_lora_rank"):
            paths["q"] = "self_attn.q_b_proj"
        found = []
        blocks, head = self.traits.get("blocks", "model.layers"), self.traits.get("head", "lm_head")
        for x in self.weights():
            layout = "nn" if re.match(self.traits.get("row_major", "$"), x.name) else "nt"
            product = Product(ASSUMED_DTYPE, 1, tokens, x.n, x.k, layout, x.epilogue)
            products = [product._replace(kind="gated") if x.gated else product]
            if x.routed:
                products = spread(product._replace(m=tokens * self.size("chosen")), self.size("experts"))
            for i in x.layers:
                path = f"{blocks}.{i}.{paths[x.name]}" if x.name in paths else head
                found += [Layer(x.name, path, x.role, each) for each in products]
        return found
