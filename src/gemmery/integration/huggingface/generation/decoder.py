"""A model's graphs for one number of rows and one capacity, and the pool that keeps them between calls."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gemmery.integration.graphs import capturing, program
from gemmery.integration.graphs.fusing import fused
from gemmery.integration.graphs.program import Obstacle
from gemmery.integration.graphs.recording import Recorder
from gemmery.integration.huggingface.generation.attention import Attention
from gemmery.integration.huggingface.generation.cache import FixedCache
from gemmery.integration.huggingface.generation.choosing import Chooser, Rules
from gemmery.integration.huggingface.generation.snapshot import Snapshot
from gemmery.integration.huggingface.generation.stand_in import stand_in, with_merged_layers
from gemmery.ops import autocast
from gemmery.ops.options import current_options
from gemmery.planner import stored
from gemmery.runtime import torch_private
from gemmery.values.gpu import Gpu

MOST_DECODERS, MOST_CHOOSERS = 8, 4
IDLE_SHARE = 1 / 8  # of the GPU's memory, for the decoders that no call is using


class Signature(NamedTuple):
    """What a decoder is built for, beside the model and a capacity."""

    rows: int
    vocabulary: int
    cache_layout: Any
    arguments: tuple[tuple[str, Any], ...]  # of the model: a constant, or None where the decoder has one


class Decoder:
    """`choose` picks a token for each row, and `forward` makes the next logits from those."""

    def __init__(self, model: Any, signature: Signature, capacity: int, gpu: Gpu) -> None:
        self.signature, self.capacity, rows = signature, capacity, signature.rows
        zeros = functools.partial(torch.zeros, dtype=torch.long, device=model.device)
        self._counters = zeros(2 + rows)  # they all advance with each token
        self._slot, self._length, self._positions = self._counters.split((1, 1, rows))
        self._tokens, self.text = zeros(rows, 1), zeros(rows, capacity)
        # A model that has its own attention may compute with the mask.
        self._has_own_attention = not model._supports_attention_backend
        self._mask = zeros(rows, capacity, dtype=torch.long if self._has_own_attention else torch.bool)
        self.unfinished = zeros(rows, dtype=torch.bool)
        self.logits = zeros(rows, signature.vocabulary, dtype=torch.float32)
        self.cache = FixedCache(signature.cache_layout, self._slot, rows, capacity)
        self.size_bytes = sum(x.nbytes for x in (*self.cache.tensors, self._mask, self.text, self.logits))
        self._choosers: dict[Hashable, tuple[Chooser, Callable[[], Any] | None]] = {}
        self._mask[:, 0] = 1

        self._nodes = fused(with_merged_layers(self._record(model, gpu)), gpu, model.device)
        step = functools.partial(program.run, self._nodes, model.device)
        with capturing.turn(model.device):
            step()  # compiles and loads its kernels
            self.forward = capturing.capture(step)

    def _record(self, model: Any, gpu: Gpu) -> list[program.Node]:
        recorder = Recorder(model.device, [*self.cache.tensors, self.logits])
        twin = stand_in(model, recorder, attention := Attention(recorder, self.cache, self._mask, gpu))
        own = {"attention_mask": self._mask, "position_ids": self._positions[:, None]}
        arguments = {
            name: own.get(name, self.cache) if x is None else x for name, x in self.signature.arguments
        }

        def step() -> None:
            inputs = twin.prepare_inputs_for_generation(self._tokens, next_sequence_length=1, **arguments)
            self.cache.is_compileable = True
            self.logits.copy_(twin(**inputs, return_dict=True).logits[:, -1])

        if (before := Snapshot(twin)).has_iterator:
            raise Obstacle("the model has an iterator, which it may advance for each token")
        nodes = recorder.record(step)
        if not before.holds(twin):
            raise Obstacle("the model changes its own attributes as it runs")
        if not self._has_own_attention and attention.calls < len(self.cache.layers):
            raise Obstacle("not all of the model's layers use Transformers' attention interface")
        return nodes

    def load(
        self, rules: Rules, ids: Tensor, logits: Tensor, cache: Any, length: int, arguments: Any
    ) -> None:
        """Rows beyond the batch see none of the prompt, and nothing reads their tokens."""
        batch, mask, positions = len(ids), arguments.get("attention_mask"), arguments.get("position_ids")
        if self._has_own_attention:  # it reads every slot, and no mask removes an earlier call's NaN
            self.cache.clear()
        self.cache.load(cache, length)
        for x in (self._counters, self._mask, self.text, self.logits):
            x.zero_()
        self._slot.fill_(length - 1)
        self._length.fill_(ids.shape[1] - 1)
        if positions is not None:
            self._positions[:batch] = positions[:, -1]
        self._mask[:batch, :length] = 1 if mask is None else mask
        if ids.shape[1]:
            self.text[:batch] = ids[:, :1]
            self.text[:batch, : ids.shape[1]] = ids
        self.logits[:batch] = logits
        self.unfinished.fill_(True)

        self._key = rules.key
        if rules.key not in self._choosers:
            self._choosers[rules.key] = Chooser(rules, self.logits), None
        self._choosers[rules.key] = self._choosers.pop(rules.key)  # the one that was used last is last
        self._choosers[rules.key][0].follow(rules)
        if len(self._choosers) > MOST_CHOOSERS:
            del self._choosers[next(iter(self._choosers))]

    def choose(self) -> list[Tensor]:
        """Any scores and logits to keep, until the next call."""
        chooser, replay = self._choosers[self._key]
        if replay:
            return replay()
        buffers = self._counters, self._tokens, self._mask, self.text, self.logits, self.unfinished
        step = functools.partial(_choose, chooser, *buffers)
        kept = step()  # a rehearsal would use up random numbers, so the first token is the warm-up
        self._choosers[self._key] = chooser, step
        with contextlib.suppress(RuntimeError):  # memory is short, or another thread has spoilt the capture
            self._choosers[self._key] = chooser, capturing.capture(step)
        return kept


def _choose(
    chooser: Chooser, counters: Tensor, tokens: Tensor, mask: Tensor, text: Tensor, *rest: Tensor
) -> Any:
    logits, unfinished = rest
    slot, length = counters.add_(1)[:2].split(1)
    chosen, *kept = chooser(logits, text, length, unfinished)
    text.index_copy_(1, length, chosen[:, None])
    torch.clamp(chosen[:, None], 0, logits.shape[1] - 1, out=tokens)  # the pad token may have no embedding
    mask.scatter_(1, slot.expand(len(mask), 1), 1)
    return kept


def _settings(device: torch.device) -> Hashable:
    """All else that decides which kernels a step runs."""
    precision = torch_private.tf32_allowed(), autocast.dtype_on(device.type)
    functions = *torch_private.global_forward_hooks(), *ALL_ATTENTION_FUNCTIONS.values()
    return current_options(), stored.generation, precision, functions


def _room_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return math.inf
    return IDLE_SHARE * torch.cuda.get_device_properties(device).total_memory


class Pool:
    """A call takes a decoder out, so threads never share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._settings: Hashable = None
        self._idle: list[Decoder] = []  # the one that was used last is last
        self._obstacles: dict[Signature, str] = {}

    def follow(self, model: Any) -> Snapshot:
        """Forgets all that was recorded, if the model has changed since."""
        with self._lock:
            settings = _settings(model.device)
            if not (self._snapshot and self._settings == settings and self._snapshot.holds(model)):
                self._snapshot, self._settings = Snapshot(model), settings
                self._idle, self._obstacles = [], {}
            return self._snapshot

    def is_stale(self, model: Any) -> bool:
        return not (self._snapshot and self._snapshot.holds(model))

    def check(self, rows: int, arguments: Any) -> None:
        for signature, reason in list(self._obstacles.items()):
            if (signature.rows, signature.arguments) == (rows, arguments):
                raise Obstacle(reason)

    def take(self, model: Any, signature: Signature, capacity: int, gpu: Gpu) -> Decoder:
        with self._lock:
            alike = [x for x in self._idle if x.signature == signature]
            found = next((x for x in alike if x.capacity >= capacity), None)
            self._idle = [x for x in self._idle if x not in ([found] if found else alike)]
            del alike
        try:
            with torch.inference_mode(False), torch.no_grad():
                return found or Decoder(model, signature, capacity, gpu)
        except torch.OutOfMemoryError:
            self._idle = []
            reason = "the GPU has no room for a cache of fixed size"
        except Exception as error:  # if it is the model's own, the ordinary loop will raise it too
            known = isinstance(error, Obstacle)
            reason = str(error) if known else f"recording the model raised {type(error).__name__}: {error}"
            self._obstacles[signature] = reason
        raise Obstacle(reason)

    def give_back(self, decoder: Decoder, snapshot: Snapshot) -> None:
        room_bytes = _room_bytes(decoder.text.device)
        with self._lock:
            if snapshot is self._snapshot and decoder.size_bytes <= room_bytes:
                self._idle.append(decoder)
            while len(self._idle) > MOST_DECODERS or sum(x.size_bytes for x in self._idle) > room_bytes:
                del self._idle[0]
