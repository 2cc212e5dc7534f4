"""Time AnalogNet's and Chronos-2's forecast per series, on one CPU core, at PEMS08's shape and horizon 12.

python benchmarks/chronos_speed.py [--chronos-sensors 4]

It needs the `chronos` extra. Both run in float32, from the readings in memory to 19 quantiles, in the batches that
`basicts eval` uses. AnalogNet forecasts all 170 sensors. Chronos-2 forecasts each series alone, so its time per series
is measured on a few of them. The status is 1 if the ratio is below the limit. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys
import timeit
from dataclasses import replace

import torch

from basicts_ext import Forecaster
from basicts_ext.data.series import Series
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.inference.inputs import bind_model
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runners.hardware import keep_freed_memory
from basicts_ext.utils.devices import describe_hardware

SENSOR_COUNT, STEP_COUNT, HORIZON = 170, 17856, 12
ANALOG_WINDOW_COUNT = 64
MIN_RATIO = 2000


def select_sensors(series: Series, count: int) -> Series:
    return replace(series, values=series.values[:, :count], sensors=series.sensors[:count], graph=None)


def measure_series_seconds(model: TrainedModel, series: Series, window_count: int, repeat_count: int) -> float:
    """Return the median time per forecast of one series. The windows are built before the clock starts."""
    model, series = bind_model(model, series, HORIZON)
    origins = torch.arange(STEP_COUNT - window_count, STEP_COUNT)
    windows = model.build_windows(model.scale_series(series), origins)

    def forecast_windows() -> None:
        for batch in model.iterate_batches(origins):
            model.predict(windows.get_batch(batch))

    seconds = statistics.median(timeit.repeat(forecast_windows, number=1, repeat=repeat_count))
    return seconds / (window_count * len(series.sensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chronos-sensors", type=int, default=4, help=f"from 1 to {SENSOR_COUNT}")
    chronos_sensor_count = parser.parse_args().chronos_sensors
    torch.set_num_threads(1)
    keep_freed_memory()
    series = simulate_traffic(SENSOR_COUNT, STEP_COUNT)
    analog = Forecaster.from_pretrained(HORIZON, device="cpu").model
    # `fit` trains nothing. Its one validation forecast loads the weights, and warms the model up.
    forecaster = Forecaster("Chronos2", HORIZON, verbose=False, device="cpu", validation_forecasts=1)
    chronos = forecaster.fit(select_sensors(series, 1)).model

    analog_seconds = measure_series_seconds(analog, series, ANALOG_WINDOW_COUNT, repeat_count=3)
    chronos_seconds = measure_series_seconds(chronos, select_sensors(series, chronos_sensor_count), 1, repeat_count=3)
    ratio = chronos_seconds / analog_seconds
    print(f"{describe_hardware(analog.device, analog.dtype)['device']}, one thread, float32")
    print(
        f"AnalogNet: {1000 * analog_seconds:.3f} ms per series, {SENSOR_COUNT} sensors x {ANALOG_WINDOW_COUNT} windows"
    )
    context_len = chronos.network.lookback
    print(
        f"Chronos-2: {1000 * chronos_seconds:.0f} ms per series, {chronos_sensor_count} sensors, context {context_len}"
    )
    print(f"Ratio: {ratio:,.0f} (limit {MIN_RATIO:,})")
    sys.exit(ratio < MIN_RATIO)


if __name__ == "__main__":
    main()
