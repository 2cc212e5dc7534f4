"""The metadata that a model stores about its training data. The field names are keys of the model file."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from basicts_ext.data.clock import describe_clock
from basicts_ext.data.series import Series


@dataclass(frozen=True)
class TrainingDataMetadata:
    name: str
    fingerprint: str  # of the readings
    sensors: list[str]
    channels: list[str]
    step_seconds: float
    training_steps: int
    training_period: list[str]  # the local times of the first and the last training step
    fitted_until: str  # the local time of the last validation step
    never_negative: bool
    synthetic: bool
    read_options: dict[str, Any]
    clock: dict[str, Any] | None = None  # from `describe_clock`; None in format version 1, whose lags count rows
    pretrained_on: list[str] | None = None  # the data sets of the weights that training started from

    @classmethod
    def from_series(cls, series: Series) -> Self:
        rows = np.array([0, series.bounds[0] - 1, series.bounds[1] - 1])
        times = [time.isoformat() for time in series.timeline.get_local_times(rows)]
        clock, options = describe_clock(series.timeline), series.options
        if clock["zone"] and not options.timezone:
            options = replace(options, timezone=clock["zone"], remembered=(*options.remembered, "timezone"))
        return cls(
            name=series.name,
            fingerprint=series.readings_fingerprint,
            sensors=list(series.sensors),
            channels=list(series.channels),
            step_seconds=series.timeline.step.total_seconds(),
            training_steps=int(series.bounds[0]),
            training_period=times[:2],
            fitted_until=times[2],
            never_negative=bool(np.nanmin(series.values[: series.bounds[1]]) >= 0),
            synthetic=series.synthetic,
            read_options=options.to_json(),
            clock=clock,
        )

    @classmethod
    def for_pretraining(cls, dataset_names: list[str], synthetic: bool) -> Self:
        """Return the metadata of a model that is tied to no sensors, step or period."""
        return cls("", "", [], [], 0, 0, [], "", False, synthetic, {}, pretrained_on=dataset_names)

    @property
    def is_fitted(self) -> bool:
        return bool(self.sensors)

    @property
    def step(self) -> pd.Timedelta:
        return pd.Timedelta(seconds=self.step_seconds)

    @property
    def first_unseen_time(self) -> pd.Timestamp:
        return pd.Timestamp(self.fitted_until) + self.step

    def overlaps_held_out(self, series: Series) -> bool:
        """Return whether the model was trained on any sensor of `series` in its validation or test period."""
        held_out = series.timeline.get_local_times(np.array([series.bounds[0], len(series.values) - 1]))
        first, last = map(pd.Timestamp, self.training_period)
        return not set(self.sensors).isdisjoint(series.sensors) and first <= held_out[1] and held_out[0] <= last

    def merge(self, newer: Self) -> Self:
        """Return the metadata after further training on the data of `newer`. ISO times sort as strings."""
        period = sorted(self.training_period + newer.training_period)
        return replace(
            self,
            fingerprint=newer.fingerprint,
            sensors=newer.sensors,
            clock=self.clock or newer.clock,
            training_period=[period[0], period[-1]],
            fitted_until=max(self.fitted_until, newer.fitted_until),
            never_negative=self.never_negative and newer.never_negative,
        )
