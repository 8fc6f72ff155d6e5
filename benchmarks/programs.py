"""Programs as most people write them, with and without gemmery: eager, and with batches of changing lengths.

    python benchmarks/programs.py [WORD...]

It needs a GPU, Transformers, PEFT and sentence-transformers. The models have their real sizes and random
weights. The two contenders take turns, and never meet the same length, so that neither warms a cache for the
other. cuDNN's attention is switched off, since planning it for each length would drown everything else.
"""

import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import figures
import peft
import torch
import transformers as hf

import gemmery
from gemmery.runtime import background

DEVICE, TURNS = "cuda", 4
TRAINED_STEPS, NEW_TOKENS, SENTENCES = 4, 16, 256  # in each turn
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
    },
    "Qwen2.5-0.5B": {
        "model_type": "qwen2",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "BERT-base": {"model_type": "bert"},
}
Length = Callable[[int, int], int]  # draws one from a range
Turn = Callable[[Any, Length], float]  # runs a model, and gives the seconds for each step, token or batch


def now_s() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def language_model(name: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(DEVICE):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**MODELS[name]), dtype=dtype)


def adapted(name: str) -> Any:
    config = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(name), config)


def sentence_encoder(name: str) -> Any:
    """Its words are the numbers of their tokens."""
    import sentence_transformers
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(1000)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModel.from_config(hf.AutoConfig.for_model(**MODELS[name])).save_pretrained(folder)
        hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0").save_pretrained(folder)
        return sentence_transformers.SentenceTransformer(folder, device=DEVICE)


class Clock(hf.TrainerCallback):
    """It leaves out the first step, which makes the optimizer's state."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (1, state.max_steps):
            self.times_s.append(now_s())


def train(model: Any, length: Length, checkpointing: bool = False) -> float:
    def collate(examples: list[Any]) -> dict[str, torch.Tensor]:
        ids = torch.randint(1000, (len(examples), length(64, 384)))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=1 + TRAINED_STEPS,
            bf16=True,
            gradient_checkpointing=checkpointing,
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = hf.Trainer(model, arguments, collate, [{}] * 1000, callbacks=[clock := Clock()])
        trainer.remove_callback(hf.ProgressCallback)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return (clock.times_s[1] - clock.times_s[0]) / TRAINED_STEPS


def generate(model: Any, length: Length, new_tokens: int = NEW_TOKENS) -> float:
    ids, start_s = torch.randint(1000, (1, length(32, 256)), device=DEVICE), now_s()
    settings = {"max_new_tokens": new_tokens, "pad_token_id": 0, "eos_token_id": None}
    model.eval().generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return (now_s() - start_s) / new_tokens


def encode(model: Any, length: Length) -> float:
    sentences, start_s = [" ".join(["7"] * length(8, 256)) for _ in range(SENTENCES)], now_s()
    model.encode(sentences, batch_size=32)
    return (now_s() - start_s) / (SENTENCES / 32)


class Program(NamedTuple):
    name: str
    baseline: str
    build: Callable[[], Any]
    turn: Turn
    accelerate: dict[str, Any]


_LLAMA, _LLAMA_LORA = (partial(build, "Llama-3.2-1B") for build in (language_model, adapted))
PROGRAMS = [
    Program(
        "Qwen2.5-0.5B, step of `Trainer`",
        "autocast, eager",
        partial(language_model, "Qwen2.5-0.5B", torch.float32),
        train,
        {"loss": True},
    ),
    Program("Llama-3.2-1B, LoRA step of `Trainer`", "bfloat16, eager", _LLAMA_LORA, train, {"loss": True}),
    Program(
        "Llama-3.2-1B with int4 weights, checkpointed LoRA step of `Trainer`",
        "bfloat16, eager",
        _LLAMA_LORA,
        partial(train, checkpointing=True),
        {"loss": True, "weights": "int4"},
    ),
    Program("Llama-3.2-1B, token of `generate`", "bfloat16, eager", _LLAMA, generate, {}),
    Program(
        "Llama-3.2-1B with int4 weights, token of `generate`",
        "bfloat16, eager",
        _LLAMA,
        generate,
        {"weights": "int4"},
    ),
    Program(
        "Llama-3.2-1B with graphs, token of `generate`",
        "bfloat16, eager",
        _LLAMA,
        partial(generate, new_tokens=128),
        {"graphs": True},
    ),
    Program(
        "BERT-base, batch of sentence-transformers",
        "float32, eager",
        partial(sentence_encoder, "BERT-base"),
        encode,
        {},
    ),
]


def turn_s(turn: Turn, model: Any, seed: int, odd: bool) -> float:
    gc.collect()  # or else the last `Trainer` keeps its optimizer's memory
    random = Random(seed)
    return turn(model, lambda least, most: random.randrange(least, most, 2) + odd)


def race_s(turn: Turn, models: tuple[Any, Any]) -> list[float]:
    """Each contender's mean, so that whatever a new length costs is counted."""
    times_s: tuple[list[float], ...] = [], []
    for seed in range(1, 1 + TURNS):
        for ours in (False, True)[:: 1 if seed % 2 else -1]:
            times_s[ours].append(turn_s(turn, models[ours], seed, ours))
    return [statistics.mean(x) for x in times_s]


def measure(program: Program) -> figures.Row:
    model = program.build()
    twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    models = model, gemmery.accelerate(twin, **program.accelerate)
    for ours in (False, True):  # it compiles kernels, which a machine does once
        turn_s(program.turn, models[ours], 0, ours)
    background.wait()
    before_s, after_s = race_s(program.turn, models)
    return figures.timed(program.name, program.baseline, 1e6 * before_s, 1e6 * after_s)


def main() -> None:
    parser = figures.parser(__doc__)
    parser.add_argument("words", nargs="*", help="run the programs with one of these in their name")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)
    for program in PROGRAMS:
        if any(word in program.name for word in args.words or [""]):
            figures.save("models", [measure(program)], args.json)


if __name__ == "__main__":
    main()
