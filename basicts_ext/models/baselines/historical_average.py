"""The historical average: each sensor's training mean at the same time of week."""

from torch import Tensor

from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.weekly_table import WeeklyTable


class HistoricalAverage(Architecture):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.table = WeeklyTable(config)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        return {"prediction": self.table(window.get_calendar_through_horizon(self.config.output_len, self.config))[0]}
