"""Scores the sums of an MSSTDT run's samples against independent noise and against an empirical copula.

python benchmarks/coherence.py RUN [--data DIR] [--split val] [--stride 13]

All rows share the weights and the calibration, and intervals do not adapt. The copula reorders the run's own
samples by the ranks of validation targets. With --split val, the first half of the validation windows fits, and the
second half is scored.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from basicts_ext.data.windows import Windows, get_split_origins
from basicts_ext.evaluation.metrics import LEVELS, MetricAccumulator, compute_sample_quantiles
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runners.diffusion import fit_noise_correlation
from basicts_ext.runs.model_file import load_model
from basicts_ext.runs.results import load_training_dataset


def draw_samples(model: TrainedModel, windows: Windows, origins: Tensor) -> Tensor:
    """Return (window, horizon, node, channel, sample) in original units."""
    return model.unscale(torch.cat(model.map_batches(lambda o: model.predict(windows.get_batch(o)).samples, origins)))


def compute_target_ranks(samples: Tensor, targets: Tensor) -> Tensor:
    """Return each target's rank among its samples, from 0 to 1. Ties and missing targets get random ranks."""
    below, equal = (compare(samples, targets.unsqueeze(-1)).sum(-1) for compare in (torch.lt, torch.eq))
    ranks = (below + torch.rand_like(targets) * (equal + 1)) / (samples.shape[-1] + 1)
    return ranks.where(~targets.isnan(), torch.rand_like(targets))


def reorder_samples(samples: Tensor, ranks: Tensor) -> Tensor:
    """Give one window's samples (horizon, node, channel, sample) the order of as many random windows of `ranks`."""
    order = ranks[torch.randperm(len(ranks))[: samples.shape[-1]]].movedim(0, -1).argsort()
    return torch.empty_like(samples).scatter_(-1, order, samples.sort().values)


def print_scores(label: str, samples: Tensor, targets: Tensor) -> None:
    accumulator = MetricAccumulator()
    for part, part_targets in zip(samples.split(16), targets.split(16), strict=True):
        accumulator.add(part.mean(-1), part_targets, compute_sample_quantiles(part, LEVELS), samples=part)
    overall = accumulator.compute_metrics()["overall"]
    print(label, *(f"{name}={value:.5f}" for name, value in overall.items() if name.startswith(("CRPS", "coverage_9"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, default=Path("datasets"))
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--stride", type=int, default=13)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(arguments.run)
    series = load_training_dataset(model, arguments.data)
    source = model.scale_series(series)
    fit_origins, origins = (get_split_origins(series, mode, model.horizon) for mode in ("val", "test"))
    if arguments.split == "val":
        fit_origins, origins = fit_origins.chunk(2)
    origins = origins[:: arguments.stride]
    fit_windows, windows = (model.build_windows(source, each) for each in (fit_origins, origins))
    if arguments.split == "val":
        fit_noise_correlation(model, fit_windows)
        model.calibrate(fit_windows)
    fit_origins = model.select_calibration_origins(fit_windows)
    ranks = compute_target_ranks(draw_samples(model, fit_windows, fit_origins), fit_windows.get_targets(fit_origins))
    samples, targets = draw_samples(model, windows, origins), windows.get_targets(origins)
    print(f"{len(origins)} {arguments.split} windows")
    print_scores("correlated noise:", samples, targets)
    print_scores("empirical copula:", torch.stack([reorder_samples(each, ranks) for each in samples]), targets)
    model.network.noise_correlation = None
    print_scores("independent noise:", draw_samples(model, windows, origins), targets)


if __name__ == "__main__":
    main()
