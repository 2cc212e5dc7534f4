"""A synthetic road network for demos, tests and timings. Scores on it do not transfer to real traffic."""

import numpy as np
from scipy.sparse import csr_array

from basicts_ext.data import adjacency
from basicts_ext.data.limits import check_series_size
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.series import SENSOR_SPLIT, Series, compute_split_bounds
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError

SENSORS_PER_ROAD = 8
_BLOCK_CELLS = 2**20


def simulate_traffic(sensors: int = 24, steps: int = 288 * 21, seed: int = 0, step: str = "5min") -> Series:
    """Simulate flow with daily and weekly seasonality, congestion that propagates upstream, outages and noise."""
    if sensors < 1 or steps < 1 or seed < 0:
        raise UserError(
            f"A simulation needs sensors >= 1, steps >= 1 and seed >= 0, got {sensors=}, {steps=}, {seed=}."
        )
    check_series_size(steps, sensors)
    rng = np.random.default_rng(seed)
    timeline = Timeline("2024-01-01", step)
    graph = _build_road_graph(sensors, rng)
    profiles = _compute_daily_profiles(timeline.get_calendar(np.arange(steps)))
    profile_weights = _sample_profile_weights(sensors, rng)
    state = _TrafficState(graph, 1440 / timeline.steps_per_day, rng)
    values = np.empty((steps, sensors), dtype=np.float32)
    block_rows = max(1, _BLOCK_CELLS // sensors)
    for start_row in range(0, steps, block_rows):
        block = profiles[start_row : start_row + block_rows]
        flow = (block @ profile_weights) * state.simulate_steps(block[:, 1:].sum(axis=1))
        flow += np.sqrt(flow) * 0.6 * rng.standard_normal(flow.shape, dtype=np.float32)
        values[start_row : start_row + block_rows] = np.maximum(flow.round(), 1)
    _add_outages(values, timeline.steps_per_day, rng)
    return Series(
        values[..., None],
        timeline,
        sensors=tuple(f"S{sensor:0{len(str(sensors - 1))}d}" for sensor in range(sensors)),
        channels=("flow",),
        bounds=compute_split_bounds(steps, SENSOR_SPLIT),
        graph=graph,
        name="Synthetic",
        zero_is_missing=True,  # no reading is zero, so stock BasicTS can mask the outages as it does on PEMS
        synthetic=True,
        options=ReadOptions().make_remembered_options(freq=step, null="zero"),
    )


def _build_road_graph(sensor_count: int, rng: np.random.Generator) -> csr_array:
    """Build directed chains of sensors; each road branches off one of the three roads before it."""
    targets = np.arange(1, sensor_count)
    branch_sources = np.maximum(targets - rng.integers(1, 3 * SENSORS_PER_ROAD, len(targets)), 0)
    sources = np.where(targets % SENSORS_PER_ROAD == 0, branch_sources, targets - 1)
    return adjacency.build_from_distances(sensor_count, sources, targets, rng.uniform(300, 900, len(targets)))


def _compute_daily_profiles(calendar: np.ndarray) -> np.ndarray:
    """Return (T, 4) profiles: the daytime base level, the morning peak, the evening peak and the weekend peak."""
    hour, is_weekend = calendar[:, 0] * 24, calendar[:, 1] > 4.5 / 7

    def compute_peak(peak_hour: float, width: float) -> np.ndarray:
        return np.exp(-0.5 * (((hour - peak_hour + 12) % 24 - 12) / width) ** 2)

    profiles = [
        0.12 + 0.55 * compute_peak(14, 4.5),
        compute_peak(8, 1.2) * ~is_weekend,
        compute_peak(17.5, 1.6) * ~is_weekend,
        compute_peak(13, 3) * is_weekend,
    ]
    return np.stack(profiles, axis=1).astype(np.float32)


def _sample_profile_weights(sensor_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the (4, N) weight of each daily profile at each sensor. Sensors on one road have similar weights."""
    road_indices = np.arange(sensor_count) // SENSORS_PER_ROAD
    inbound, leisure, volume = rng.random((3, road_indices[-1] + 1))[:, road_indices]
    weights = np.stack([np.ones(sensor_count), 0.15 + 0.5 * inbound, 0.65 - 0.5 * inbound, 0.3 * leisure])
    return (weights * (200 + 300 * volume) * rng.uniform(0.8, 1.2, sensor_count)).astype(np.float32)


class _TrafficState:
    """An AR(1) demand offset per road, and congestion that starts at random, propagates upstream and decays."""

    def __init__(self, graph: csr_array, step_minutes: float, rng: np.random.Generator) -> None:
        sensor_count = graph.shape[0]
        self.rng, self.step_minutes = rng, step_minutes
        self.downstream_weights = csr_array(
            graph.multiply(1 / np.maximum(graph.sum(axis=1), 1e-9)[:, None]), dtype=np.float32
        )
        self.road_indices = np.arange(sensor_count) // SENSORS_PER_ROAD
        self.congestion = np.zeros(sensor_count, dtype=np.float32)
        self.demand_offset = np.zeros(self.road_indices[-1] + 1, dtype=np.float32)

    def simulate_steps(self, peak_intensity: np.ndarray) -> np.ndarray:
        """Return (T, N) flow multipliers for the next steps. `peak_intensity`, shape (T,), scales the onset rate."""
        congestion_decay, demand_decay = np.exp(-self.step_minutes / np.array([150, 360])).tolist()
        propagation_rate = float(1 - np.exp(-self.step_minutes / 20))
        onset_probability = min(self.step_minutes / 1440, 0.1) * (0.3 + 3 * peak_intensity[:, None])
        step_count = len(peak_intensity)
        is_onset = self.rng.random((step_count, len(self.congestion)), dtype=np.float32) < onset_probability
        congestion_rows = is_onset * np.float32(1.5)
        demand_rows = self.rng.standard_normal((step_count, len(self.demand_offset)), dtype=np.float32)
        demand_rows *= 0.1 * (1 - demand_decay**2) ** 0.5
        for congestion, demand_offset in zip(congestion_rows, demand_rows, strict=True):
            congestion += congestion_decay * (
                (1 - 0.7 * propagation_rate) * self.congestion
                + 0.7 * propagation_rate * (self.downstream_weights @ self.congestion)
            )
            demand_offset += demand_decay * self.demand_offset
            self.congestion, self.demand_offset = congestion, demand_offset
        return np.exp(demand_rows[:, self.road_indices] - np.minimum(congestion_rows, 1.5) * 0.6)


def _add_outages(values: np.ndarray, steps_per_day: float, rng: np.random.Generator) -> None:
    """Set about 1% of `values` to NaN in place, in runs of about two hours."""
    step_count, sensor_count = values.shape
    mean_length = max(1.0, min(steps_per_day / 12, step_count / 20))
    outage_count = int(0.01 * values.size / mean_length)
    outages = (
        rng.integers(0, step_count, outage_count),
        rng.geometric(1 / mean_length, outage_count),
        rng.integers(0, sensor_count, outage_count),
    )
    for start_row, row_count, sensor in zip(*outages, strict=True):
        values[start_row : start_row + row_count, sensor] = np.nan
