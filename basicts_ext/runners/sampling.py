"""The runner of a model whose point forecast is the mean of its samples."""

from basicts_ext.runners.base import Runner

_VALIDATION_SAMPLE_COUNT = 2  # one antithetic pair


class SamplingRunner(Runner):
    def validate(self, train_step: int | None = None, train_epoch: int | None = None) -> float:
        """Validate on few samples: with all of them, one validation would take longer than an epoch."""
        config = self.model.config
        sample_count, config.samples = config.samples, _VALIDATION_SAMPLE_COUNT
        try:
            return super().validate(train_step, train_epoch)
        finally:
            config.samples = sample_count
