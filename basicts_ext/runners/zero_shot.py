"""The runner of a large pre-trained model that is used as published."""

from dataclasses import replace

import torch

from basicts_ext.data.windows import subsample_evenly
from basicts_ext.evaluation.calibration import QuantileCalibrator
from basicts_ext.evaluation.metrics import LEVELS
from basicts_ext.inference.trained_model import OnProgress
from basicts_ext.runners.base import Runner


class ZeroShotRunner(Runner):
    """The model's config has `repository` and `validation_forecasts`."""

    def calibrate(self, on_progress: OnProgress) -> dict[str, float | None]:
        """Keep the model's own quantiles, and validate on few windows: calibration would take hours on a CPU."""
        model, config, windows = self.trained, self.model.config, self.val_windows
        model.metadata = replace(model.metadata, pretrained_on=[f"the training data of {config.repository}"])
        model.calibration = QuantileCalibrator(torch.ones(len(LEVELS)))
        window_count = max(1, config.validation_forecasts // self.source.series.values[0].size)
        origins = subsample_evenly(windows.get_origins_with_targets(), window_count)

        def predict_batch(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return model.unscale(model.predict(windows.get_batch(batch)).point), windows.get_targets(batch)

        return model.accumulate_metrics(predict_batch, origins, on_progress=on_progress).compute_metrics()["overall"]
