"""Fits a family's cost model to measurements."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from records import Record
from scipy.optimize import least_squares

from gemmery.families import FAMILIES
from gemmery.planner.calibration import BLOCK_SCALED, VERSION, main_loop
from gemmery.search.cost import CostModel, Layers, Table
from gemmery.values.gpu import known_gpus

# How strongly a weight is held to the one it starts from, against errors in the logarithm of time.
_STIFFNESS = 0.1
# An error common to all of a problem's plans changes no pick within a family, so part of it is forgiven.
_FORGIVEN = 0.6
_HIDDEN = {"hopper": (96, 64), "portable": (32, 24)}
_STEPS_PER_GROUP, _BATCH_GROUPS = 5, 64
_BLUR = 0.1  # noise on the network's inputs, in standard deviations, which keeps it smooth
_CAUTION = 1.5  # calling a slow plan fast costs more than the reverse
_OWN_VOTES = 2  # of a GPU's own measurement, against one that it borrows
_LONE_PASSES = 3  # over one main loop's measurements, which are too few for the usual number of steps


class Group(NamedTuple):
    """One problem's plans of one family and precision."""

    main_loop: str
    table: Table
    times_us: np.ndarray
    best_us: float  # of all the problem's plans

    @property
    def relevance(self) -> np.ndarray:
        """Plans near the best must be told apart. The others need only look bad."""
        return (
            np.maximum((self.best_us / self.times_us) ** 2, 0.25) * (24 / max(24, len(self.times_us))) ** 0.5
        )


def groups(record: Record, family: str) -> list[Group]:
    found, best_us = [], min(us for _, us in record.timed)
    ordered = sorted(
        (x for x in record.timed if x[0].family == family), key=lambda pair: pair[0].precision or ""
    )
    for _, group in itertools.groupby(ordered, key=lambda pair: pair[0].precision):
        plans, times_us = zip(*group, strict=True)
        problem = plans[0].applied_to(record.case.problem)
        gpu = known_gpus()[record.gpu]
        # A choice that is newer than a measurement was off in it.
        names = FAMILIES[family].space(problem, gpu).names
        choices = {name: np.array([plan.config.get(name, 0) for plan in plans]) for name in names}
        table = Table.of(FAMILIES[family].work(problem, gpu, choices), len(plans))
        found.append(Group(main_loop(problem), table, np.array(times_us), best_us))
    return found


def _fit_weights(data: Sequence[Group], start: CostModel) -> CostModel:
    names, member = data[0].table.names, data[0].table.resources.T
    work = np.concatenate([group.table.terms_us for group in data], axis=1).T.astype(float)
    log_times = np.log(np.concatenate([group.times_us for group in data]))[:, None]
    relevance = np.concatenate([group.relevance for group in data])[:, None]
    counts = np.array([len(group.times_us) for group in data])
    starts = np.cumsum(counts) - counts
    origin = np.log([*(start.weights.get(name, 1.0) for name in names), start.overlap])

    def weigh(errors: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(relevance * errors, starts) / np.add.reduceat(relevance, starts)
        return relevance * (errors - _FORGIVEN * means.repeat(counts, axis=0))

    def predict(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time of `CostModel.analyse`, and the derivatives of its logarithm by `x`."""
        weighted, order = work * np.exp(x[:-1]), np.exp(x[-1])
        serial, busy = np.hsplit(weighted @ member + 1e-9, [1])
        norm = (busy**order).sum(axis=1, keepdims=True) ** (1 / order)
        slopes = (busy / norm) ** (order - 1)
        by_weight = weighted * (np.hstack((np.ones_like(serial), slopes)) @ member.T)
        by_order = (slopes * busy * np.log(busy / norm)).sum(axis=1, keepdims=True)
        return serial + norm, np.hstack((by_weight, by_order)) / (serial + norm)

    found = least_squares(
        lambda x: np.append(weigh(np.log(predict(x)[0]) - log_times), _STIFFNESS * (x - origin)),
        origin,
        lambda x: np.vstack((weigh(predict(x)[1]), _STIFFNESS * np.eye(len(x)))),
        bounds=([-9] * len(names) + [0], [6] * len(names) + [3]),
        loss="soft_l1",
        f_scale=0.05,
        max_nfev=60,
    )
    *weights, overlap = (float(f"{value:.4g}") for value in np.exp(found.x))
    return CostModel(dict(zip(names, weights, strict=True)), overlap)


def _fit_correction(data: Sequence[Group], models: dict[str, CostModel], hidden: Sequence[int]) -> Layers:
    def padded(rows: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).float() for row in rows], batch_first=True)

    analysed = [models[group.main_loop].analyse(group.table) for group in data]
    inputs, relevance = padded(x.T for *_, x in analysed), padded(group.relevance for group in data)
    missed = padded(np.log(group.times_us / us) for group, (us, *_) in zip(data, analysed, strict=True))
    seen = inputs[relevance > 0]
    centre, spread = seen.mean(0), seen.std(0) + 0.1
    scaled, steps = (inputs - centre) / spread, _STEPS_PER_GROUP * len(data)

    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise((seen.shape[1], *hidden, 1))]
    network = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.ReLU())][:-1])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.3)
    pace = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for batch in torch.randint(len(data), (steps, _BATCH_GROUPS)):
        x, weights = scaled[batch], relevance[batch]
        errors = network(x + _BLUR * torch.randn_like(x))[..., 0] * 0.2 - missed[batch]
        errors = errors - _FORGIVEN * (weights * errors).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        errors = torch.where(errors < 0, _CAUTION * errors, errors)
        losses = torch.nn.functional.smooth_l1_loss(errors, 0 * errors, reduction="none", beta=0.2)
        optimizer.zero_grad()
        (weights * losses).mean().backward()
        optimizer.step()
        pace.step()

    with torch.no_grad():  # fold the scaling of inputs and output into the layers
        layers[0].weight *= (seen.std(0) > 0) / spread  # an input that never varied has taught nothing
        layers[0].bias -= layers[0].weight @ centre
        layers[-1].weight *= 0.2
        layers[-1].bias *= 0.2
        return [(layer.weight.numpy().round(4), layer.bias.numpy().round(4)) for layer in layers]


def _stored(layers: Layers) -> list[Any]:
    return [[part.astype(float).round(4).tolist() for part in layer] for layer in layers]


def fit(family: str, records: Sequence[Record], reference_gpu: str) -> dict[str, Any]:
    """The content of a family's calibration file.

    The reference GPU gives the weights and the correction. Each other GPU gets a correction of its own for
    the main loops that it has measured. So does the reference GPU for block scales.
    """
    data: dict[str, dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))  # by GPU and main loop
    for record in records:
        for group in groups(record, family):
            data[record.gpu][group.main_loop].append(group)
    if not (reference := data.pop(reference_gpu, None)):
        raise SystemExit(f"no measurement of the {family} family is from an {reference_gpu}")

    # The best-measured main loop is where the others start from.
    loops = sorted(reference, key=lambda loop: -len(reference[loop]))
    models: dict[str, CostModel] = {}
    for loop in loops:
        models[loop] = _fit_weights(reference[loop], models.get(loops[0], CostModel()))

    def correction(chosen: Sequence[Group]) -> list[Any]:
        return _stored(_fit_correction(chosen, models, _HIDDEN[family])) if family in _HIDDEN else []

    adapted = {
        gpu: {
            loop: correction(own[loop] * _OWN_VOTES + reference[loop])
            for loop in sorted(own)
            if loop in models
        }
        for gpu, own in data.items()
    }
    if BLOCK_SCALED in models:
        adapted[reference_gpu] = {BLOCK_SCALED: correction(reference[BLOCK_SCALED] * _LONE_PASSES)}

    return {
        "version": VERSION,
        "gpus": [reference_gpu, *data],
        "kernels": sorted({record.kernels[family] for record in records if family in record.kernels}),
        "models": {loop: {"overlap": x.overlap, "weights": x.weights} for loop, x in sorted(models.items())},
        "features": reference[loops[0]][0].table.features,
        "correction": correction([group for loop in loops for group in reference[loop]]),
        "adapted": adapted,
    }
