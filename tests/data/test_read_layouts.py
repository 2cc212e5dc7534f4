"""Times in several columns, columns that are hours, columns by position, masks and weather columns."""

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError


def make_counts(step="1h", start="2024-01-30", day_count=4):
    """Two sensors with numeric ids, across the end of a month."""
    times = pd.date_range(start, pd.Timestamp(start) + pd.Timedelta(days=day_count), freq=step, name="time")[:-1]
    return pd.DataFrame(np.random.default_rng(1).integers(30, 900, (len(times), 2)), times, ["7101", "7102"])


def make_long(counts, make_time_columns):
    rows = counts.reset_index().melt("time", var_name="station", value_name="vol")
    return pd.DataFrame(make_time_columns(rows.time.dt)).assign(station=rows.station, vol=rows.vol)


def make_day_rows(counts, labels):
    dates = counts.index[:: len(labels)].date
    days = [pd.DataFrame(counts[name].to_numpy().reshape(-1, len(labels)), columns=labels) for name in counts]
    return pd.concat(day.assign(station_id=name, date=dates) for day, name in zip(days, counts, strict=True))


def format_minutes(minutes):
    return f"{minutes // 60:02}:{minutes % 60:02}"


TIME_COLUMNS = {
    "short parts": lambda t: {"Yr": t.year, "M": t.month, "D": t.day, "HH": t.hour, "MM": t.minute},
    "reversed parts": lambda t: {
        "Min": t.minute,
        "Hr": t.hour,
        "DD": t.day,
        "Mon": t.strftime("%b"),
        "YY": t.year % 100,
    },
    "parts and a clock": lambda t: {"Jahr": t.year, "Monat": t.month, "Tag": t.day, "Uhrzeit": t.strftime("%H:%M")},
    "float parts": lambda t: {
        "year": t.year * 1.0,
        "month": t.month * 1.0,
        "day": t.day * 1.0,
        "hour": t.hour * 1.0,
        "minute": t.minute * 1.0,
    },
    "seconds": lambda t: {"date": t.date, "hour": t.hour, "min": t.minute, "sec": t.second},
    "hhmm": lambda t: {"date": t.strftime("%Y%m%d"), "time": t.hour * 100 + t.minute},
    "minute of day": lambda t: {"date": t.date, "minute": t.hour * 60 + t.minute},
    "period index": lambda t: {"date": t.date, "interval": t.hour * 4 + t.minute // 15 + 1},
    "yymmdd, hours to 24": lambda t: {"Datum": t.strftime("%y%m%d"), "Stunde": t.hour + 1, "Minute": t.minute},
    "ddmmyy": lambda t: {"fecha": t.strftime("%d%m%y"), "hora": t.strftime("%H:%M")},
    "clock to 24:00": lambda t: {"date": t.date, "time": (t.hour * 60 + t.minute + 15).map(format_minutes)},
    "timestamp to 24:00": lambda t: {
        "time": t.strftime("%Y-%m-%d ") + (t.hour * 60 + t.minute + 15).map(format_minutes)
    },
    "meridiem": lambda t: {"date": t.date, "time": t.strftime("%I:%M"), "half": t.strftime("%p")},
}


@pytest.mark.parametrize("variant", TIME_COLUMNS)
def test_time_in_several_columns_is_read(variant, read_csv, assert_series_matches):
    counts = make_counts("15min")
    table = make_long(counts, TIME_COLUMNS[variant])
    series = read_csv(table)
    assert_series_matches(series, counts)
    assert_series_matches(read(table), counts)
    assert_series_matches(read(table, options=series.options), counts)


def test_time_parts_under_any_name_follow_the_advice(read_csv, assert_series_matches):
    counts = make_counts()
    table = make_long(counts, lambda t: {"year": t.year, "kk": t.month, "pv": t.day, "tunti": t.hour})
    with pytest.raises(UserError, match=r"time_column=.*year, month, day") as error:
        read_csv(table)
    assert "start=" not in str(error.value)
    assert_series_matches(read_csv(table, time_column=("year", "kk", "pv", "tunti")), counts)


def test_unnamed_hour_column_is_not_taken_for_sensors(read_csv, assert_series_matches):
    counts = make_counts()
    table = make_long(counts, lambda t: {"date": t.date, "godzina": t.hour})
    for rows in (table, table[table.station == "7101"].drop(columns="station")):
        with pytest.raises(UserError, match="'godzina' may number the 24 periods"):
            read_csv(rows, value_column="vol")
    assert_series_matches(read_csv(table, time_column=("godzina", "date")), counts)


def test_end_labels_apply_to_a_partial_day(write_file, assert_series_matches):
    counts = make_counts()[:80]
    table = make_long(counts, lambda t: {"date": t.strftime("%Y-%m-%d"), "hour": t.hour + 1})
    paths = [write_file(rows.to_csv(index=False), f"{date}.csv") for date, rows in table.groupby("date")]
    series = read(paths)
    assert_series_matches(series, counts)
    assert_series_matches(read(paths[-1], options=series.options), counts[72:])
    assert_series_matches(read(counts[73:], options=series.options), counts[73:])


HOUR_LABELS = {
    "from 0": [str(hour) for hour in range(24)],
    "from 1": [str(hour) for hour in range(1, 25)],
    "prefixed": [f"hour_{hour:02}" for hour in range(24)],
    "prefixed from 1": [f"H{hour}" for hour in range(1, 25)],
    "suffixed": [f"{hour}h" for hour in range(24)],
    "to 24:00": [f"{hour}:00" for hour in range(1, 25)],
    "hhmm": [f"{hour:02}00" for hour in range(24)],
    "ranges": [f"{hour}-{hour + 1}" for hour in range(24)],
    "clock ranges": [f"{hour:02}:00-{(hour + 1) % 24:02}:00" for hour in range(24)],
    "inclusive ranges": [f"{hour:02}:00 - {hour:02}:59" for hour in range(24)],
    "meridiem ranges": [f"{(hour - 1) % 12 + 1}:00-{hour % 12 + 1}:00{'AP'[11 <= hour < 23]}M" for hour in range(24)],
    "meridiem": [f"{(hour - 1) % 12 + 1} {'AP'[hour >= 12]}M" for hour in range(24)],
}


@pytest.mark.parametrize("variant", HOUR_LABELS)
def test_hour_columns_are_read(variant, read_csv, assert_series_matches):
    counts = make_counts()
    table = make_day_rows(counts, HOUR_LABELS[variant]).assign(daily_total=np.arange(8) + 9000)
    assert_series_matches(read_csv(table), counts)
    assert_series_matches(read_csv(table[:4]), counts[["7101"]])
    one_station, expected = table[:4].drop(columns="station_id"), counts[["7101"]].set_axis(["value"], axis=1)
    assert_series_matches(read_csv(one_station), expected)
    assert_series_matches(read(one_station[HOUR_LABELS[variant]].set_axis(counts.index[::24])), expected)
    assert_series_matches(read_csv(table, freq="1D", aggregate="sum"), counts.resample("1D").sum())


def test_numbered_columns_are_settled_by_freq(read_csv, assert_series_matches):
    counts = make_counts("15min")
    table = make_day_rows(counts, [f"V{index:02}" for index in range(96)])
    assert_series_matches(read_csv(table), counts)
    table = table[:4].drop(columns="station_id")
    with pytest.raises(UserError, match=r"times of day, pass freq='15min'.*sensors, freq='1D'"):
        read_csv(table)
    assert read_csv(table, freq="15min").values.ravel().tolist() == counts["7101"].tolist()
    assert read_csv(table, freq="1D").values.shape == (4, 96, 1)


def test_24_daily_sensors_remain_sensors(read_csv):
    frame = pd.DataFrame(np.arange(120).reshape(5, 24), pd.date_range("2024-01-01", periods=5))
    assert read(frame).values.shape == read(frame.add_prefix("sensor_")).values.shape == (5, 24, 1)
    assert read_csv(frame.to_csv(), freq="1D").values.shape == (5, 24, 1)
    assert read_csv(frame, start="2024-01-01", freq="1h").values.shape == (5, 24, 1)


@pytest.mark.parametrize(
    "labels", [[f"HOR{hour}" for hour in range(1, 13)], [f"{hour}:00" for hour in range(12)], list(range(1, 13))]
)
@pytest.mark.parametrize("has_value_column", [False, True])
def test_half_day_rows_are_refused(labels, has_value_column, read_csv):
    table = make_day_rows(make_counts(), labels).assign(half=["-", "="] * 8)
    with pytest.raises(UserError, match="half a day"):
        read_csv(table, value_column=labels[: int(has_value_column)])


@pytest.mark.parametrize(
    ("file_name", "title"),
    [("%Y_%m_%d", ""), ("counts%Y%m%d", ""), ("%d.%m.%Y", ""), ("day%j", "Counts of %Y-%m-%d\n")],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_file_per_day_takes_its_date_from_the_name_or_title(
    file_name, title, is_transposed, write_file, tmp_path, assert_series_matches
):
    counts = make_counts().add_prefix("L")
    for day, rows in counts.groupby(counts.index.normalize()):
        rows = rows.set_axis(rows.index.strftime("%H:%M"))
        write_file(day.strftime(title) + (rows.T if is_transposed else rows).to_csv(), day.strftime(f"{file_name}.csv"))
    assert_series_matches(read(tmp_path), counts)


def test_day_without_a_clear_date_is_refused(write_file):
    text = "name,0:00,1:00,2:00,3:00\na,1,2,3,4\nb,5,6,7,8\n"
    with pytest.raises(UserError, match="no column has dates"):
        read(write_file(text))
    path = write_file(f"Counts of 2024-01-05\n{text}", "export_2024-02-01.csv")
    with pytest.raises(UserError, match=r"different dates.*start="):
        read(path)
    series = read(path, options=ReadOptions(start="2024-01-05"))
    assert (series.timeline.start, series.values[:, 1, 0].tolist()) == (pd.Timestamp("2024-01-05"), [5, 6, 7, 8])


def test_columns_are_selected_by_position(write_file, read_csv, assert_series_matches):
    counts = make_counts("5min", "2024-03-04", 1)
    table = make_long(counts, lambda t: {"time": t.strftime("%m/%d/%Y %H:%M:%S")})
    metadata = {
        "district": 3,
        "route": 80,
        "direction": "E",
        "type": "ML",
        "length": None,
        "samples": 20,
        "observed": 100,
    }
    table = table.drop(columns="vol").assign(**metadata, flow=table.vol, speed=61.5)
    text = table.to_csv(index=False, header=False)
    with pytest.raises(UserError, match=r"value_column=.*numbered from 0"):
        read_csv(text)
    assert_series_matches(read_csv(text, value_column=9), counts)
    series = read_csv(text, sensor_column=1, value_column=9)
    assert_series_matches(series, counts)
    assert_series_matches(read(write_file(text), options=series.options), counts)
    with_header = read_csv(table, time_column=0, sensor_column=1, value_column=9, date_order="mdy")
    assert_series_matches(with_header, counts)
    assert with_header.options.value_column == ("flow",)
    with pytest.raises(UserError, match="Unknown value_column"):
        read_csv(counts.to_csv(), value_column=1)


def test_sensor_column_is_obeyed_without_times(read_csv, assert_series_matches):
    counts = make_counts()
    table, options = make_long(counts, lambda t: {}), {"start": "2024-01-30", "freq": "1h"}
    assert_series_matches(read_csv(table, **options), counts)
    assert_series_matches(read_csv(table.rename(columns={"station": "n"}), sensor_column="n", **options), counts)
    with pytest.raises(UserError, match="from 95 to 96 rows"):
        read_csv(table[1:], **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "@relation Toy\n@frequency hourly\n@data\nT1:2024-01-01 00-00-00:1,2,3\nT2:2024-01-01 00-00-00:4,5,6\n",
            "tsf",
        ),
        ("V1,V2,V3,V4\nH1,1,2,3\nH2,4,5,6\n", "Transpose"),
        ("id,a,b,c\n11,1,2,3\n12,4,5,6\n", "Transpose"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"start": "2024-01-01", "freq": "1h"}])
def test_series_per_line_is_refused(text, message, options, read_csv):
    with pytest.raises(UserError, match=message):
        read_csv(text, **options)


@pytest.mark.parametrize(
    ("name", "valid", "missing"),
    [("available_mask", 1, 0), ("is_valid", True, False), ("Missing", "no", "yes"), ("mask", 1, 0), ("mask", 0, 1)],
)
def test_mask_column_is_applied(name, valid, missing, long_frame, wide_frame, read_csv, assert_series_matches):
    long_frame[name] = [missing] * 5 + [valid] * 211
    expected = wide_frame.astype(float)
    expected.iloc[:5, 0] = np.nan
    assert_series_matches(read_csv(long_frame), expected)
    assert_series_matches(read(long_frame, options=ReadOptions(value_column="flow")), expected)
    assert_series_matches(read(wide_frame.assign(**{f"007_{name}": long_frame[name][:72].to_numpy()})), expected)


@pytest.mark.parametrize("name", ["Temperature(°C)", "rain_1h", "Wind speed (m/s)", "is_holiday", "Niederschlag"])
def test_weather_columns_are_not_sensors(name, wide_frame, assert_series_matches):
    frame = wide_frame.assign(**{name: np.arange(72) % 5})
    series = read(frame[["North", name]])
    assert_series_matches(series, wide_frame[["North"]])
    assert_series_matches(read(frame[["North", name]], options=series.options), wide_frame[["North"]])
    with pytest.raises(UserError, match=r"value_column=.*covariates="):
        read(frame)
    assert_series_matches(read(frame, options=ReadOptions(covariates=name)), wide_frame)
    assert read(frame, options=ReadOptions(value_column=name)).sensors == (name,)


def test_streets_named_like_weather_are_sensors(wide_frame):
    names = ("Snow Hill", "Temple Way", "Rainier Ave")
    assert read(wide_frame.set_axis(names, axis=1)).sensors == names


def test_rare_text_among_markers_is_not_a_sensor(read_csv):
    frame = make_counts(day_count=40).assign(event="None")
    frame.iloc[1, 2] = "River Day"
    assert read_csv(frame.to_csv()).sensors == ("7101", "7102")


@pytest.mark.parametrize(("other", "expected"), [("5.856,03", 14283), ("0,5", 14283), ("7.25", 14.283)])
def test_decimal_mark_is_judged_from_all_columns(other, expected, read_csv):
    text = f"day;usage;trips\n2024-01-01;{other};14.283\n2024-01-02;{other};8.175\n"
    assert read_csv(text, value_column="trips").values[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("delimiter", ",;")
def test_inconsistent_thousands_separators_require_decimal(delimiter, read_csv):
    text = "day;lat;trips\n2024-01-01;40.41;14.283\n2024-01-02;40.41;8693\n".replace(";", delimiter)
    with pytest.raises(UserError, match=r"14\.283 or 14283.*decimal=',' for the second"):
        read_csv(text)
    assert read_csv(text, decimal=",").values.ravel().tolist() == [14283, 8693]


def test_conflict_names_the_distinguishing_column(long_frame):
    lanes = pd.concat([long_frame.assign(lane=1), long_frame.assign(lane=2, flow=1)])
    with pytest.raises(UserError, match="sensor_column='sensor' sensor_column='lane'") as error:
        read(lanes, options=ReadOptions(value_column="flow", freq="2h", aggregate="sum"))
    assert "first" not in str(error.value)


def test_total_and_blank_rows_of_a_day_are_skipped(write_file):
    text = "name,0:00,1:00,2:00,3:00\n,veh,veh,veh,veh\na,1,2,3,4\ndead,,,,\n,,,,\nTotal,1,2,3,4\n"
    assert read(write_file(text, "2024-01-05.csv")).sensors == ("a", "dead")


def test_hour_columns_with_an_absent_hour_are_not_sensors(read_csv):
    table = make_day_rows(make_counts(), range(24))[:4].drop(columns=["station_id", 3])
    with pytest.raises(UserError, match="freq='1h'"):
        read_csv(table)
    for series in (read_csv(table, freq="1h"), read_csv(table.rename(columns=lambda name: f"hour {name}"))):
        assert series.values.shape == (96, 1, 1) and np.isnan(series.values[3::24]).all()


def test_short_names_are_not_taken_for_time_parts(read_csv):
    counts = make_counts()
    letters = pd.DataFrame(dict.fromkeys("dmyh", counts["7101"]))
    assert read_csv(letters, start="2024-01-01", freq="1h").values.shape == (96, 4, 1)
    assert read(letters[::24].set_axis(["H1", "H2", "H3", "H4"], axis=1)).values.shape == (4, 4, 1)
    table = make_long(counts, lambda t: {"date": t.date, "hour": t.hour, "min": t.hour + 20, "mm": t.day % 2})
    assert read_csv(table, value_column="vol").values.shape == (96, 2, 1)
