"""The runner of MS-STDT: an optional search for the scales' anchor steps, forecasting, then the noise's correlation."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from basicts_ext.data.windows import Windows, subsample_evenly
from basicts_ext.evaluation.metrics import LEVELS, compute_pinball_loss, compute_sample_quantiles
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.base import Window
from basicts_ext.models.msstdt.anchors import pool_targets, sample_latents
from basicts_ext.models.msstdt.diffusion import make_strictly_increasing
from basicts_ext.runners.base import Runner
from basicts_ext.runners.sampling import SamplingRunner

_SEARCH_FRACTION = 0.2  # of the time budget, or of the scheduled steps
_SEARCH_WINDOW_COUNT = 16


def make_window(batch: dict[str, Tensor]) -> Window:
    return Window(batch["inputs"], batch["inputs_mask"], batch["inputs_timestamps"][:, -1])


def fit_noise_correlation(model: TrainedModel, windows: Windows) -> None:
    """Fit the noise to held-out `windows`: training errors are smaller, and less correlated, than a forecast's."""
    network: Any = model.network.eval()
    fitted_mask = ~model.scaler.unfitted_mask.to(model.device)  # the others' targets are not in the network's units

    def compute_latents(origins: Tensor) -> Tensor:
        batch = windows.get_batch(origins)
        return network.compute_latents(make_window(batch), batch["targets"], batch["targets_mask"] & fitted_mask).cpu()

    latents = model.map_batches(compute_latents, model.select_calibration_origins(windows))
    network.noise_correlation.fit(torch.cat(latents))


class DiffusionRunner(SamplingRunner):
    def run_phases(self) -> None:
        if self.model.config.anchor_search and self.model.config.scale_count > 1 and not self.is_fine_tuning:
            if self.checkpoint:
                self.clock.seconds = self.checkpoint["runner"]["seconds"]["anchor_search"]
            else:
                self.search_anchors()
        super().run_phases()
        if self.model.noise_correlation is not None:
            fit_noise_correlation(self.trained, self.val_windows)

    def validate(self, train_step: int | None = None, train_epoch: int | None = None) -> float:
        """Where the point forecast needs samples, draw them with the fast sampler."""
        config = self.model.config
        sampler, config.sampler = config.sampler, "fast"
        try:
            return super().validate(train_step, train_epoch)
        finally:
            config.sampler = sampler

    def draw_cpu_inputs(self, origins: Tensor) -> tuple:
        # Outside a CUDA graph the model draws this flag itself.
        return *super().draw_cpu_inputs(origins), self.model.draw_fusion_flag() if self.uses_cuda_graphs else None

    def compute_loss(
        self, origins: Tensor, masked_window_count: int = 0, use_fusion_loss: bool | None = None
    ) -> Tensor:
        self.model.use_fusion_loss = use_fusion_loss
        return super().compute_loss(origins, masked_window_count)

    def search_anchors(self) -> None:
        """Train a one-scale model, and anchor each scale where its latents best match the coarse validation data."""
        cfg = deepcopy(self.cfg)
        cfg.model_config.update(ablation="no_mss", anchor_search=False, correlated_noise=False)
        cfg["minutes"] = cfg.minutes and _SEARCH_FRACTION * cfg.minutes
        cfg["num_steps"] = max(1, round(_SEARCH_FRACTION * self.count_scheduled_steps()))
        self.reporter.log("Training a one-scale model to search for the anchors")
        context = replace(self.context, directory=self.directory / "anchor_search")
        search_runner = DiffusionRunner(cfg, self.source.series, context)
        search_runner.train()
        origins = subsample_evenly(self.val_windows.get_origins_with_targets(), _SEARCH_WINDOW_COUNT)
        losses, sizes = zip(*(self._score_latents(search_runner, origin) for origin in origins.split(1)), strict=True)
        curves = torch.stack(losses).sum(0) / torch.stack(sizes).sum(0).clamp(min=1e-12).unsqueeze(1)
        anchors = make_strictly_increasing([0, *curves[1:].argmin(1).tolist()], cfg.model_config.diffusion_steps)
        self.model.denoiser.anchors = anchors
        self.extra_results["anchor_search"] = {"anchors": anchors, "CRPS_by_scale_and_step": curves.tolist()}
        self.clock.restart_at(search_runner.sync_clock())  # that clock includes the time before a resumption
        self.seconds["anchor_search"] = self.clock.seconds
        self.reporter.log(f"Anchors: {anchors}")

    def _score_latents(self, search_runner: Runner, origin: Tensor) -> tuple[Tensor, Tensor]:
        """Return one window's summed pinball loss (scale, diffusion step), and its summed |target| (scale,)."""
        latents = sample_latents(search_runner.model.eval(), make_window(self.val_windows.get_batch(origin)))
        quantiles = self.trained.unscale(compute_sample_quantiles(latents, LEVELS))
        targets = pool_targets(self.model, self.val_windows.get_targets(origin)[0].to(self.device)).cpu()
        losses = [compute_pinball_loss(quantiles, pooled, LEVELS).nansum((1, 2, 3)) for pooled in targets]
        return torch.stack(losses), targets.abs().nansum((1, 2, 3))
