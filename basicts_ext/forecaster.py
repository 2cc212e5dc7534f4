"""The Python entry point: fit, save, load, predict, backtest and update."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext import registry
from basicts_ext.config.config import Config, apply_overrides, parse_horizon
from basicts_ext.config.stored import CODE_SETTINGS, restore_config
from basicts_ext.data.cleaning.cleaner import find_end_of_readings
from basicts_ext.data.clock import find_row
from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.reindex import slice_series
from basicts_ext.data.series import Series
from basicts_ext.data.timeline import count_steps, format_step
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN
from basicts_ext.errors import UserError
from basicts_ext.inference.backtest import Backtest, check_grouping, score_segments
from basicts_ext.inference.export import open_prediction_writer
from basicts_ext.inference.forecast import Forecast
from basicts_ext.inference.inputs import bind_model, clean_inputs, prepare_history
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runs import model_file
from basicts_ext.runs.update import fit_model, update_model
from basicts_ext.utils.progress import ProgressReporter

_PRETRAINED_WARM_UP_DAYS = 28  # of history before a backtest without training, or a third of the data


class Forecaster:
    """`Forecaster("MSSTDT", horizon=24).fit(frame).predict(frame)`.

    `settings` are those of `basicts run --set`. Each method that takes `data` takes whatever `basicts data import`
    reads, a pandas frame or a NumPy array, and that command's reading options as keywords.
    """

    def __init__(
        self, model: str = "AnalogNet", horizon: int | str = 12, verbose: bool = True, **settings: Any
    ) -> None:
        self._config: Config | None = Config(model, horizon=horizon, **settings)
        self._reporter = ProgressReporter(quiet=not verbose)
        self._model: TrainedModel | None = None
        self._path: Path | None = None
        self._code_settings: dict[str, Any] = {}
        self._horizon: int | str | None = None  # replaces the model's own

    @classmethod
    def load(cls, path: str | Path, verbose: bool = True, **settings: Any) -> Self:
        """From a model file or a run directory. `settings` may change the device, the precision and the sampling.

        A model file stores no code, so to train on with a custom `loss`, `optimizer`, `lr_scheduler` or `callbacks`,
        pass them here again.
        """
        forecaster = cls.__new__(cls)
        forecaster._config, forecaster._horizon, forecaster._reporter = None, None, ProgressReporter(quiet=not verbose)
        forecaster._code_settings = {name: settings.pop(name) for name in CODE_SETTINGS if name in settings}
        forecaster._path = Path(path)
        forecaster._model = model_file.load_model(Path(path), settings)
        return forecaster

    @classmethod
    def from_pretrained(cls, horizon: int | str = 24, verbose: bool = True, **settings: Any) -> Self:
        """Return the shipped AnalogNet, which forecasts any data without `fit`."""
        forecaster = cls.load(registry.PRETRAINED_MODEL_PATH, verbose, **settings)
        forecaster._horizon = parse_horizon(horizon)
        return forecaster

    def save(self, path: str | Path) -> None:
        model_file.save_model(self.model, Path(path))

    @property
    def model(self) -> TrainedModel:
        if self._model is None:
            raise UserError("This Forecaster has not been fitted. Call fit first, or use Forecaster.load.")
        return self._model

    def fit(self, data: Any, graph: Any = None, minutes: float | None = None, **options: Any) -> Self:
        """Train from the start. The weights that `backtest` scores never see the test split (the last fifth)."""
        cfg = self._build_config()
        _check_holidays(cfg.model_name, cfg.model, options)
        apply_overrides(cfg, {} if minutes is None else {"minutes": minutes})
        series = _read_series(data, ReadOptions.from_json(options), graph)
        self._log(series.notes)
        self._model, self._horizon = fit_model(cfg, series, self._reporter), None
        return self

    def update(self, data: Any, minutes: float | None = None, **options: Any) -> Self:
        """Train on from the present weights, on the newer data alone or on old and new together.

        The last 15% of it validates and recalibrates. New weights are kept only if they do better there.
        """
        series = self._read(data, options)
        self._model, self._horizon = (
            update_model(self.model, self._build_config(), series, minutes, self._reporter),
            None,
        )
        return self

    def predict(self, data: Any, horizon: int | str | None = None, **options: Any) -> Forecast:
        """Forecast the steps that follow the last reading of `data`."""
        series = self._read(data, options)
        end = find_end_of_readings(series.values)
        model, series, notes = self._choose_model(self.model, series, horizon, end)
        history, origin = prepare_history(model, series)
        if origin < model.min_history_steps:
            raise UserError(
                f"{model.name} needs the latest {model.min_history_steps} steps of {format_step(model.metadata.step)}, "
                f"and the readings hold {origin}. Give a longer history."
            )
        lookback = model.network.lookback
        if origin < lookback <= model.metadata.training_steps and not model.network.scales_windows:
            self._reporter.log(f"{model.name} can use {lookback} steps of history, and was given {origin}.")
        forecast = Forecast.from_model(model, history, origin, self.model.network.supports_samples)
        forecast.notes[:0] = notes
        self._log(forecast.notes)
        return forecast

    def backtest(
        self, data: Any, since: Any = None, stride: int | str = 1, by: str = "step", **keywords: Any
    ) -> pd.DataFrame:
        """Return the scores of `run_backtest`, `by` step (`overall`, `horizon_1`, ...), sensor, hour or date."""
        check_grouping(by)
        return self.run_backtest(data, since, stride, **keywords).get_scores(by)

    def run_backtest(
        self,
        data: Any,
        since: Any = None,
        stride: int | str = 1,
        horizon: int | str | None = None,
        refit: int | str | None = None,
        output: str | Path | None = None,
        **options: Any,
    ) -> Backtest:
        """Forecast from every `stride`-th step of `data`, and score the forecasts.

        They begin after the period that the model was validated on, or at the time `since`. With `refit`, a copy of the
        model is updated that often, on the readings before then. `output` is a .csv, .parquet or .npz file.
        """
        raw = self._read(data, options)
        model, series = bind_model(self.model, raw, self._horizon if horizon is None else horizon)
        timeline, end = series.timeline, find_end_of_readings(series.values)
        origins = self._select_origins(model, series, end, since, count_steps(stride, timeline.step, "stride"))
        first, refit_steps = int(origins[0]), None if refit is None else count_steps(refit, timeline.step, "refit")
        series = clean_inputs(series, first)
        notes, in_sample_count = list(series.notes), 0

        def iterate_segments() -> Iterator[tuple[TrainedModel, Tensor]]:
            nonlocal in_sample_count
            current, remaining, next_refit = self.model, origins, first + (refit_steps or end)
            while len(remaining):
                origin = int(remaining[0])
                if refit_steps and origin >= next_refit:
                    self._reporter.log(f"Refitting on the readings before {timeline.get_times(np.array([origin]))[0]}")
                    cfg, quiet = self._build_config(), ProgressReporter(quiet=True)
                    current, next_refit = (
                        update_model(current, cfg, slice_series(raw, 0, origin), None, quiet),
                        origin + refit_steps,
                    )
                chosen, _, choice_notes = self._choose_model(current, raw, model.horizon, origin)
                notes.extend(note for note in choice_notes if note not in notes)
                segment_end = next_refit
                if current.latest is not None and (row := _find_unseen_row(current.latest, series)) > origin:
                    segment_end = min(segment_end, row)
                segment, remaining = remaining[remaining < segment_end], remaining[remaining >= segment_end]
                if chosen.metadata.is_fitted and chosen.metadata.training_period:
                    start = find_row(timeline, end, chosen.metadata.training_period[0])
                    in_sample_count += int(
                        ((segment < _find_unseen_row(chosen, series)) & (segment + model.horizon > start)).sum()
                    )
                yield chosen, segment

        writer = (
            nullcontext() if output is None else open_prediction_writer(Path(output), series, origins, model.horizon)
        )
        with writer as on_batch, self._reporter.track_progress("Backtesting") as on_progress:
            backtest = score_segments(iterate_segments(), series, origins, on_progress, on_batch)
        if in_sample_count:
            notes.append(f"{in_sample_count} of {len(origins)} windows are in-sample: the model was fitted on them.")
        backtest.summary.update(in_sample=in_sample_count > 0, synthetic=self.model.metadata.synthetic, notes=notes)
        self._log(notes)
        return backtest

    def _select_origins(self, model: TrainedModel, series: Series, end: int, since: Any, stride: int) -> Tensor:
        if since is not None:
            first = find_row(series.timeline, end, since)
        elif self.model.metadata.is_fitted:
            # As in `basicts eval`, the first scored window's latest inputs are unseen too.
            first = _find_unseen_row(model, series) + PROTOCOL_INPUT_LEN
        else:
            day_steps = max(1, round(series.timeline.steps_per_day))
            first = min(_PRETRAINED_WARM_UP_DAYS, end // (3 * day_steps)) * day_steps
        first = max(first, model.min_history_steps)
        if first > end - model.horizon:
            raise UserError(
                f"There is nothing to score: that needs {model.min_history_steps} steps of history and then "
                f"{model.horizon} more, from {series.timeline.get_times(np.array([first]))[0]}. "
                "Give newer readings, or an earlier `since`."
            )
        return torch.arange(first, end - model.horizon + 1, stride)

    def _choose_model(
        self, model: TrainedModel, series: Series, horizon: int | str | None, origin: int
    ) -> tuple[TrainedModel, Series, list[str]]:
        """Bind the variant that forecasts at `origin`: the fallback, or the latest weights if they ended before it."""
        horizon = self._horizon if horizon is None else horizon
        bound, aligned = bind_model(model, series, horizon)
        if model.fallback is not None and bound.sensor_indices is None and bound.horizon == model.fallback.horizon:
            note = f"{model.fallback.name} forecasts instead of {model.name}, which lost to it on validation data."
            if origin >= min(model.fallback.min_history_steps, round(7 * series.timeline.steps_per_day)):
                return *bind_model(model.fallback, series), [note]
        if model.latest is not None and origin >= _find_unseen_row(model.latest, aligned):
            return *bind_model(model.latest, series, horizon), []
        return bound, aligned, []

    def _log(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._reporter.log(note)

    def _build_config(self) -> Config:
        if self._config is not None:
            return deepcopy(self._config)
        model = self.model
        if model.metadata.is_fitted:
            return restore_config(model.name, model.settings, self._code_settings)
        source = True if self._path == registry.PRETRAINED_MODEL_PATH else self._path
        shape = {key: value for key, value in model.model_config.items() if key in model.network.shape_settings}
        return Config(model.name, horizon=self._horizon or model.horizon, pretrained=source, **shape)

    def _read(self, data: Any, keywords: dict[str, Any]) -> Series:
        """Read newer readings as the training data was read."""
        _check_holidays(self.model.name, type(self.model.network), keywords)
        stored_options = ReadOptions.from_json(self.model.metadata.read_options)
        return _read_series(data, stored_options.merge(ReadOptions.from_json(keywords)))


def _read_series(data: Any, options: ReadOptions, graph: Any = None) -> Series:
    if not isinstance(data, Series):
        return read(data, graph, options)
    holidays, clean = options.holidays or data.options.holidays, data.options.clean and options.clean
    return replace(
        data, options=data.options.merge(ReadOptions(holidays=holidays, clean=clean, remembered=("holidays",)))
    )


def _find_unseen_row(model: TrainedModel, series: Series) -> int:
    """Return the first row after the model's fitted period, or a row beyond any origin if there is none."""
    return find_row(series.timeline, len(series.values) + 1, model.metadata.first_unseen_time)


def _check_holidays(model_name: str, architecture: type, keywords: dict[str, Any]) -> None:
    if keywords.get("holidays") is not None and not getattr(architecture, "supports_covariates", False):
        raise UserError(f"{model_name} cannot use holidays. Choose AnalogNet, or leave --holidays out.")
