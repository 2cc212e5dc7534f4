"""One forecast of every sensor, in original units and at real times."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext.data.clock import find_period_boundaries
from basicts_ext.data.series import Series
from basicts_ext.data.timeline import DAY, Timeline, parse_step
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.evaluation.metrics import compute_sample_quantiles
from basicts_ext.inference.export import build_long_frame, format_for_text
from basicts_ext.inference.inputs import describe_missing_covariates, find_unsupported
from basicts_ext.inference.totals import build_paths
from basicts_ext.inference.trained_model import AdaptivePredictor, TrainedModel
from basicts_ext.utils.io import check_suffix, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
_MAX_PANELS = 12
_MIN_LEVEL = 0.001


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Frames have a row for each time and a column for each sensor, or each (sensor, channel) if there are several.

    A forecast that no reading supports is NaN. `notes` says which those are, and which readings were left out.
    """

    times: pd.DatetimeIndex
    sensors: list[str]
    channels: list[str]
    notes: list[str]
    model_name: str
    _point: np.ndarray  # (time, sensor, channel)
    _get_quantiles: Callable[[Tensor], np.ndarray]  # levels -> (time, sensor, channel, level)
    _get_paths: Callable[[], np.ndarray]  # -> (path, time, sensor, channel), calibrated jointly
    _get_samples: Callable[[], np.ndarray] | None
    _history: Series
    _origin: int  # the row of `_history` at `times[0]`

    @classmethod
    def from_model(cls, model: TrainedModel, history: Series, origin: int, needs_samples: bool = False) -> Self:
        """With `needs_samples`, a point model's `samples` are its joint paths."""
        origins, model = torch.tensor([origin]), model.restrict_sign(history)
        predictor = AdaptivePredictor(model, model.build_windows(model.scale_series(history), origins))
        prediction = predictor.predict(origins)
        is_empty, notes = find_unsupported(model, history, origin)
        point = model.unscale(prediction.point)[0]

        def get_quantiles(levels: Tensor) -> np.ndarray:
            return np.where(is_empty[..., None], np.nan, model.compute_quantiles(prediction, levels)[0].numpy())

        @cache
        def get_paths() -> np.ndarray:
            scores = predictor.get_recent_scores(origins)
            ends = model.compute_quantiles(replace(prediction, interval_factors=None), torch.tensor([0.05, 0.95]))[0]
            # The earlier errors already show how wide intervals must be, except just after a shift.
            scores = scores * predictor.errors.compute_shift_factors(scores).clamp(min=1).sqrt()
            daily_scores = scores[0, predictor.errors.latest_count - 1 :]
            paths = build_paths(daily_scores, point.flatten(1), *ends.flatten(1, 2).unbind(-1)).unflatten(
                2, point.shape[1:]
            )
            return np.where(is_empty, np.nan, (paths.clamp_(min=0) if model.metadata.never_negative else paths).numpy())

        def get_samples() -> np.ndarray:
            if prediction.samples is None:
                return get_paths()
            return np.where(
                is_empty, np.nan, model.unscale(prediction.adapt(prediction.samples))[0].movedim(-1, 0).numpy()
            )

        return cls(
            history.timeline.get_times(np.arange(origin, origin + model.horizon)).rename("time"),
            list(history.sensors),
            list(history.channels),
            [*history.notes, *describe_missing_covariates(model, history, origin), *notes],
            model.name,
            np.where(is_empty, np.nan, point.numpy()),
            get_quantiles,
            get_paths,
            get_samples if needs_samples or prediction.samples is not None else None,
            replace(history, synthetic=model.metadata.synthetic),
            origin,
        )

    @property
    def point(self) -> pd.DataFrame:
        return self._build_frame(self._point, self.times)

    @property
    def samples(self) -> np.ndarray | None:
        """(sample, time, sensor, channel) from a model that draws samples, and from totals; else None."""
        return None if self._get_samples is None else self._get_samples()

    def aggregate(self, freq: str | None = None, groups: Mapping[str, Sequence[Any]] | None = None) -> "Forecast":
        """Return the forecast of sums over periods of `freq`, such as 1D, and over named `groups` of sensors.

        Periods follow the local clock. One that began before the forecast includes its readings so far, and one that
        ends after the horizon is left out.
        """
        history, first_row, notes = self._history, self._origin, list(self.notes)
        starts, end = np.arange(len(self.times)), self._origin + len(self.times)
        if freq is not None:
            boundaries = find_period_boundaries(history.timeline, freq, self._origin, end)
            if len(boundaries) < 2:
                raise UserError(
                    f"No period of {freq} is complete by the last step, {self.times[-1]}. Use a longer horizon."
                )
            if boundaries[-1] < end:
                notes.append(f"The last {end - boundaries[-1]} steps make no whole period of {freq}, and are left out.")
            first_row, starts, end = boundaries[0], boundaries[:-1] - boundaries[0], boundaries[-1]
        readings = np.full((self._origin - first_row, *self._point.shape[1:]), np.nan, np.float32)
        readings[max(0, -first_row) :] = history.values[max(0, first_row) : self._origin]
        if len(readings):
            suffix = ", and is empty where one is missing" if np.isnan(readings).any() else ""
            notes.append(f"The first total includes the {len(readings)} readings of its period so far{suffix}.")
        members = None if groups is None else [self._find_group_members(name, ids) for name, ids in groups.items()]
        if members == []:
            raise UserError("groups is empty. Name at least one group, or leave it out.")

        def sum_groups(values: np.ndarray) -> np.ndarray:
            return values if members is None else np.stack([values[..., each, :].sum(-2) for each in members], -2)

        def compute_totals(values: np.ndarray) -> np.ndarray:
            """Map (path, time, sensor, channel) to (path, period, group, channel)."""
            whole = np.concatenate([np.broadcast_to(readings, (len(values), *readings.shape)), values], 1)
            return sum_groups(np.add.reduceat(whole[:, : end - first_row], starts, 1))

        paths, point = compute_totals(self._get_paths()), compute_totals(self._point[None])[0]

        def get_quantiles(levels: Tensor) -> np.ndarray:
            quantiles = compute_sample_quantiles(torch.from_numpy(np.moveaxis(paths, 0, -1).copy()), levels).numpy()
            return quantiles if np.nanmin(paths, initial=0) < 0 else np.maximum(quantiles, 0)

        sensors, origin = self.sensors if groups is None else [str(name) for name in groups], self._origin
        times, history = (
            history.timeline.get_times(first_row + starts).rename("time"),
            replace(history, values=sum_groups(history.values[:origin])),
        )
        if freq is not None:  # the totals have no earlier readings of their own step
            timeline = Timeline(times[0], freq, by_wall_clock=times.tz is not None and parse_step(freq) >= DAY)
            history, origin = replace(history, values=history.values[:0], timeline=timeline), 0
        return Forecast(
            times,
            sensors,
            self.channels,
            notes,
            self.model_name,
            point,
            get_quantiles,
            lambda: paths,
            lambda: paths,
            history,
            origin,
        )

    def _find_group_members(self, name: str, sensors: Sequence[Any]) -> list[int]:
        names = self._validate_sensors(sensors)
        if not names or len(set(names)) < len(names):
            raise UserError(f"The group '{name}' must list at least one sensor, and each only once.")
        return [self.sensors.index(each) for each in names]

    def quantile(self, level: float) -> pd.DataFrame:
        return self._build_frame(self._compute_quantiles([level])[..., 0], self.times)

    def to_frame(self, quantiles: Sequence[float] = ()) -> pd.DataFrame:
        """Long form: time, sensor, channel if there are several, forecast, then q0.05 and so on."""
        columns = {"forecast": self.point.to_numpy()}
        if levels := sorted(set(quantiles)):
            values = self._compute_quantiles(levels)
            columns |= {f"q{level:g}": values[..., index] for index, level in enumerate(levels)}
        return build_long_frame(self.times, self.sensors, self.channels, columns)

    def save(self, path: str | Path, quantiles: Sequence[float] = ()) -> None:
        """Write `to_frame` as CSV, Parquet or JSON, by the file's ending."""
        path, frame = Path(path), self.to_frame(quantiles)
        suffix = check_suffix(path, TABLE_SUFFIXES)
        if suffix == ".parquet":
            return write_atomically(path, frame.to_parquet(index=False))
        frame = format_for_text(frame, escape_formulas=suffix == ".csv")
        if suffix == ".json":
            text = frame.to_json(orient="records", force_ascii=False, double_precision=6)
        else:
            text = frame.to_csv(index=False)
        write_atomically(path, text.encode())

    def plot(self, sensors: Any = None, path: str | Path | None = None) -> "Figure":
        """A fan chart of one sensor, of several, or of the first few. With a `path` it is also saved there."""
        from matplotlib.backend_bases import FigureCanvasBase
        from matplotlib.figure import Figure

        from basicts_ext.plotting.fan_chart import INTERVAL_LEVELS, draw_fan_chart
        from basicts_ext.plotting.style import add_legend

        rows = np.arange(max(0, self._origin - max(48, 3 * len(self.times))), self._origin)
        point, recent = (
            self.point,
            self._build_frame(self._history.values[rows], self._history.timeline.get_times(rows)),
        )
        quantiles = {level: self.quantile(level) for band in INTERVAL_LEVELS for level in band}
        columns = (
            point.columns[: _MAX_PANELS // 2] if sensors is None else point[self._validate_sensors(sensors)].columns
        )
        if len(columns) > _MAX_PANELS:
            raise UserError(f"A plot holds up to {_MAX_PANELS} panels, not {len(columns)}. Name fewer sensors.")
        figure = Figure(figsize=(8, 0.6 + 2.2 * len(columns)), layout="constrained")
        for axes, column in zip(figure.subplots(len(columns), squeeze=False)[:, 0], columns, strict=True):
            title = column if isinstance(column, str) else ", ".join(column)
            title += " (synthetic)" if self._history.synthetic else ""
            draw_fan_chart(
                axes, title, recent[column], point[column], {q: each[column] for q, each in quantiles.items()}
            )
        add_legend(figure)
        if path is not None:
            suffix = check_suffix(Path(path), [f".{kind}" for kind in FigureCanvasBase.get_supported_filetypes()])
            figure.savefig(image := io.BytesIO(), format=suffix[1:], dpi=120)
            write_atomically(Path(path), image.getvalue())
        return figure

    def _validate_sensors(self, sensors: Any) -> list[str]:
        names = [str(sensor) for sensor in ([sensors] if np.ndim(sensors) == 0 else sensors)]
        for name in names:
            if name not in self.sensors:
                raise make_unknown_name_error("sensor", name, self.sensors)
        return names

    def _compute_quantiles(self, levels: Sequence[float]) -> np.ndarray:
        for level in levels:
            if not _MIN_LEVEL <= level <= 1 - _MIN_LEVEL:
                raise UserError(f"A quantile is a fraction from {_MIN_LEVEL} to {1 - _MIN_LEVEL}, not {level:g}.")
        return self._get_quantiles(torch.tensor(levels, dtype=torch.float32))

    def _build_frame(self, values: np.ndarray, times: pd.DatetimeIndex) -> pd.DataFrame:
        columns = pd.MultiIndex.from_product([self.sensors, self.channels], names=["sensor", "channel"])
        columns = columns if len(self.channels) > 1 else columns.droplevel("channel")
        return pd.DataFrame(values.reshape(len(times), len(columns)), times, columns)
