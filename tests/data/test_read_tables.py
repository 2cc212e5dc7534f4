"""Formatting variants of a table give the same series; ambiguous or invalid tables raise UserError."""

import gzip
import json
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basicts_ext.data import limits
from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError

HYPOTHESIS_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def format_with_separators(frame, marks):
    return frame.map(lambda value: f"{value:,.1f}".translate(str.maketrans(",.", marks)))


def format_split_time_csv(frame, time_format):
    return frame.assign(date=frame.index.strftime("%d.%m.%Y"), hour=frame.index.strftime(time_format)).to_csv(
        index=False
    )


CSV_WRITERS = {
    "plain": lambda frame: frame.to_csv(),
    "tabs": lambda frame: frame.to_csv(sep="\t"),
    "decimal commas": lambda frame: frame.to_csv(sep=";", decimal=","),
    "thousands commas": lambda frame: format_with_separators(frame, ",.").to_csv(),
    "thousands points": lambda frame: format_with_separators(frame, ".,").to_csv(sep=";"),
    "thousands spaces": lambda frame: format_with_separators(frame, "\u202f,").to_csv(sep=";"),
    "day first": lambda frame: frame.to_csv(date_format="%d/%m/%Y %H:%M"),
    "short year": lambda frame: frame.to_csv(date_format="%d.%m.%y %H:%M"),
    "am and pm": lambda frame: frame.to_csv(date_format="%m/%d/%Y %I:%M:%S %p"),
    "month names": lambda frame: frame.to_csv(date_format="%a, %b %d, %Y %H:%M"),
    "compact": lambda frame: frame.to_csv(date_format="%Y%m%d%H%M"),
    "midnight without a time": lambda frame: frame.to_csv(date_format="%d/%m/%Y %H:%M").replace(" 00:00", ""),
    "date and time": lambda frame: format_split_time_csv(frame, "%H:%M"),
    "midnight date and time": lambda frame: format_split_time_csv(frame, "%I:%M %p").replace(
        ".2024,", ".2024 12:00:00 AM,"
    ),
    "periods": lambda frame: frame.assign(
        date=frame.index.date, time=[f"{hour}:00 - {hour + 1}:00" for hour in frame.index.hour]
    ).to_csv(index=False),
    "date and hour": lambda frame: format_split_time_csv(frame, "%H"),
    "date parts": lambda frame: frame.assign(year=2024, month=1, day=frame.index.day, hour=frame.index.hour).to_csv(
        index=False
    ),
    "day numbers": lambda frame: frame.set_axis(pd.Index(45302 + np.arange(72) / 24, name="time")).to_csv(),
    "titles": lambda frame: "Counts, all sites\nExported,2024-05-01\n\n" + frame.to_csv(),
    "units": lambda frame: frame.to_csv().replace("North\n", "North\n,veh,veh,veh\n"),
    "footer": lambda frame: frame.to_csv() + "Total,1,2,3\n\nSource: the city\n",
    "blank rows and columns": lambda frame: "".join(f",{line},\n,,,,,\n\n" for line in frame.to_csv().splitlines()),
    "repeated header": lambda frame: frame[:30].to_csv() + frame[30:].to_csv(),
    "out of order": lambda frame: frame.sample(frac=1, random_state=0).to_csv(),
    "rows twice": lambda frame: pd.concat([frame, frame]).to_csv(),
    "row numbers": lambda frame: frame.reset_index().to_csv(),
    "unnamed time": lambda frame: frame.rename_axis(None).to_csv(),
    "status columns": lambda frame: frame.assign(**{"007-status": 0, "Remark": "checked"}).to_csv(),
    "windows": lambda frame: "\ufeff" + frame.to_csv(lineterminator="\r\n"),
}


@pytest.mark.parametrize("variant", CSV_WRITERS)
def test_wide_csv_variant_is_read(variant, wide_frame, write_file, assert_series_matches):
    assert_series_matches(read(write_file(CSV_WRITERS[variant](wide_frame))), wide_frame)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_encoding_is_detected(encoding, wide_frame, write_file, assert_series_matches):
    wide_frame = wide_frame.rename(columns={"North": "Père à Süd"})
    assert_series_matches(read(write_file(wide_frame.to_csv(), encoding=encoding)), wide_frame)


def test_encoding_option_is_used(wide_frame, write_file, assert_series_matches):
    wide_frame = wide_frame.rename(columns={"Côte": "Невский"})
    assert_series_matches(
        read(write_file(wide_frame.to_csv(), encoding="cp1251"), options=ReadOptions(encoding="cp1251")), wide_frame
    )


@pytest.mark.parametrize("names", [("time", "sensor", "flow"), ("ds", "unique_id", "y"), ("when", "where", "cars")])
def test_long_table_is_read(names, wide_frame, long_frame, write_file, assert_series_matches):
    long_frame = long_frame.set_axis(names, axis=1).sample(frac=1, random_state=0)
    assert_series_matches(read(write_file(long_frame.to_csv(index=False))), wide_frame)
    assert_series_matches(read(long_frame), wide_frame)
    assert_series_matches(read(long_frame.set_index(list(names[:2]))), wide_frame)


def test_numeric_id_column_is_detected_under_any_name(wide_frame, long_frame, assert_series_matches):
    ids = {"007": 2, "Côte": 10, "North": 400017}
    frame = long_frame.assign(sensor=long_frame.sensor.map(ids)).rename(columns={"sensor": "where"})
    assert_series_matches(read(frame), wide_frame.rename(columns=lambda name: str(ids[name])))


@pytest.mark.parametrize("ids", [("20110101", "20120304"), ("10-1-12", "10-1-13"), ("007", "7")])
def test_numeric_and_date_like_ids_remain_strings(ids, write_file):
    rows = [f"{sensor},2024-01-0{day},5\n" for day in (1, 2, 3) for sensor in ids]
    assert read(write_file("sensor,time,flow\n" + "".join(rows))).sensors == ids


def test_empty_line_in_single_column_is_a_missing_reading(write_file):
    series = read(write_file("flow\n1\n\n3\n\n"), options=ReadOptions(start="2024-01-01", freq="1h"))
    np.testing.assert_array_equal(series.values.ravel(), [1, np.nan, 3])


def test_several_numeric_columns_require_value_column(long_frame, wide_frame, assert_series_matches):
    long_frame["speed"] = 50.5
    with pytest.raises(UserError, match=r"'flow', 'speed'.*value_column="):
        read(long_frame)
    assert_series_matches(read(long_frame.rename(columns={"flow": "y"})), wide_frame)
    two_channels = read(long_frame, options=ReadOptions(value_column=("speed", "flow")))
    assert two_channels.channels == ("speed", "flow") and two_channels.values[0, 2].tolist() == [
        50.5,
        wide_frame.North.iloc[0],
    ]
    with pytest.raises(UserError, match="Did you mean 'speed'"):
        read(long_frame, options=ReadOptions(value_column="sped"))


def test_two_sensor_columns_form_one_id(long_frame):
    lanes = pd.concat([long_frame.assign(lane="in"), long_frame.assign(lane="out", flow=1)])
    with pytest.raises(UserError, match="sensor_column="):
        read(lanes)
    series = read(lanes, options=ReadOptions(sensor_column=("sensor", "lane")))
    assert series.sensors[:2] == ("007 in", "007 out") and (series.values[:, 1] == 1).all()


def test_table_with_one_column_per_hour_is_read(wide_frame, long_frame, write_file, assert_series_matches):
    days = long_frame.assign(date=long_frame.time.dt.date, hour=long_frame.time.dt.strftime("%H:%M"))
    assert_series_matches(
        read(write_file(days.pivot(index=["date", "sensor"], columns="hour", values="flow").to_csv())), wide_frame
    )


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "csv.tar.gz", "parquet", "xlsx"])
def test_compressed_and_binary_formats_are_read(suffix, wide_frame, long_frame, tmp_path, assert_series_matches):
    path = tmp_path / f"readings.{suffix}"
    for frame in (wide_frame, long_frame):
        {"parquet": frame.to_parquet, "xlsx": frame.to_excel}.get(suffix, frame.to_csv)(path)
        assert_series_matches(read(path), wide_frame)


def test_workbook_sheet_is_detected_or_selected_by_key(wide_frame, tmp_path, assert_series_matches):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Counts"]}).to_excel(writer, sheet_name="About")
        wide_frame.to_excel(writer, sheet_name="Flow", startrow=3, startcol=1)
    assert_series_matches(read(path), wide_frame)
    with pd.ExcelWriter(path, mode="a") as writer:
        (wide_frame * 2).to_excel(writer, sheet_name="Twice")
    with pytest.raises(UserError, match=r"Flow, Twice.*key="):
        read(path)
    assert_series_matches(read(path, options=ReadOptions(key="Twice")), wide_frame * 2)


@pytest.mark.filterwarnings("ignore:serializing objects with pickle")
@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_pandas_hdf5_is_read(layout, wide_frame, tmp_path, assert_series_matches):
    pytest.importorskip("tables")
    wide_frame.to_hdf(tmp_path / "speeds.h5", key="df", format=layout)
    assert_series_matches(read(tmp_path / "speeds.h5"), wide_frame)


def test_date_order_is_shared_between_files(wide_frame, write_file, assert_series_matches):
    parts = [wide_frame[:30], wide_frame[24:]]  # they overlap, and the dates of the first are ambiguous
    paths = [
        write_file(part.to_csv(date_format="%d/%m/%Y %H:%M"), f"part{index}.csv") for index, part in enumerate(parts)
    ]
    assert_series_matches(read(paths), wide_frame)
    assert_series_matches(read(paths[0].parent), wide_frame)
    assert_series_matches(read(paths[0].parent / "part*.csv"), wide_frame)


@pytest.mark.parametrize("same_header", [True, False])
def test_one_file_per_sensor_is_detected(same_header, wide_frame, write_file, assert_series_matches):
    paths = [
        write_file(wide_frame[name].rename("count" if same_header else name).to_csv(), f"{name}.csv")
        for name in wide_frame
    ]
    series = read(paths)
    assert_series_matches(series, wide_frame)
    assert_series_matches(read(paths[2], options=series.options), wide_frame[["North"]])


def test_period_files_of_one_sensor_are_concatenated(wide_frame, write_file, assert_series_matches):
    paths = [
        write_file(part[["North"]].to_csv(), f"{index}.csv")
        for index, part in enumerate([wide_frame[:40], wide_frame[36:]])
    ]
    assert_series_matches(read(paths), wide_frame[["North"]])


def test_missing_markers_become_nan(write_file):
    path = write_file("time,a,b\n2024-01-01,0,n/a\n2024-01-02,-1,\n2024-01-04,closed,\n2024-01-05,4\n")
    with pytest.raises(UserError, match=r"'closed' in column 'a', data row 3.*missing_value="):
        read(path)
    options = {"missing_value": ("closed", "-1")}
    series = read(path, options=ReadOptions(**options))
    np.testing.assert_array_equal(series.values[:, 0, 0], [0, np.nan, np.nan, np.nan, 4])
    assert series.sensors == ("a", "b") and np.isnan(series.values[:, 1]).all()
    assert np.isnan(read(path, options=ReadOptions(**options, null="zero")).values[0, 0, 0])


def test_ambiguous_dates_require_date_order(write_file):
    path = write_file("day,a\n01/02/2024,1\n01/03/2024,2\n01/04/2024,3\n")
    with pytest.raises(UserError, match=r"01/02/2024.*date_order="):
        read(path)
    assert read(path, options=ReadOptions(date_order="mdy")).timeline.start == pd.Timestamp("2024-01-02")


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_ambiguous_numbers_require_decimal(mark, other, write_file):
    path = write_file(f"day;a\n2024-01-01;1{mark}234\n2024-01-02;987\n")
    with pytest.raises(UserError, match=r"1\.234 or 1234.*decimal="):
        read(path)
    assert read(path, options=ReadOptions(decimal=mark)).values[0].item() == pytest.approx(1.234)
    assert read(path, options=ReadOptions(decimal=other)).values[0].item() == 1234


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("time,a\n", "no readings"),
        ("time,a\n2024-01-01,\n2024-01-02,\n", "Every reading is missing"),
        ("time,a\n2024-01-01,1\n2024-01-02,inf\n", "infinite"),
        ("time,a\n2024-01-01,1\n2024-01-02,1e99\n", "too large"),
        ("time,a,b\n2024-01-01,1,2\n2024-01-02,1,2\n2024-01-03,1", "truncated"),
        ("time,a\n2024-01-01,1\n2024-01-02,1\n2024-01-03,1,5\n", "more cells"),
        ("time,a\n2024-01-01,1,5\n2024-01-02,2,5\n", "more cells"),
        ('time,a,note\n2024-01-01,1,x\n2024-01-02,1,x\n2024-01-03,1,"x\n2024-01-04,3,y\n', "quotation mark"),
        ("sensor,2024-01-01,2024-01-02,2024-01-03\na,1,2,3\nb,1,2,3\n", "Transpose the table"),
        ("time,a,a\n2024-01-01,1,2\n2024-01-02,1,2\n", "named 'a'"),
        ("time,a\n2024-01-01,1\n2024-02-30,2\n2024-01-03,3\n", "'2024-02-30'.*not a time"),
        ("time,a\n2024-01-01,1\nsoon,2\n2024-01-03,3\n", "'soon'.*not a time"),
        ("time,a\n2024-01-01,1\n2024-01-02,2\n2024-01-02,3\n", "'a' at 2024-01-02 00:00 is 2 and 3"),
        ("time,a\n2024-01-01,1\n2024-02-01,2\n2024-03-01,3\n", "months apart"),
        ("time,a\n2024-01-01 00:00Z,1\n2024-01-01 01:00,2\n", "no UTC offset"),
        ("time,a\n2024-01-01,1\n", "freq="),
        ("a,b\n1,2\n3,4\n", "start= and freq="),
    ],
)
def test_invalid_csv_is_rejected(text, message, write_file):
    with pytest.raises(UserError, match=message):
        read(write_file(text))


@pytest.mark.parametrize("suffix", ["csv.gz", "zip", "xlsx", "parquet", "npz", "npy", "h5"])
def test_damaged_file_is_rejected(suffix, wide_frame, tmp_path):
    path = tmp_path / f"readings.{suffix}"
    path.write_bytes(gzip.compress(wide_frame.to_csv().encode())[:100])
    with pytest.raises(UserError, match=f"readings.{suffix} cannot be read"):
        read(path)


def test_archive_is_not_extracted_to_disk(wide_frame, tmp_path, write_file, assert_series_matches):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in" / "a.zip", "w") as archive:
        archive.writestr("../up.csv", wide_frame.to_csv())
        archive.writestr("README.txt", "Counts")
    assert_series_matches(read(tmp_path / "in" / "a.zip"), wide_frame)
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.zip"]


def test_unpacked_size_is_limited(wide_frame, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1500)
    wide_frame.to_csv(tmp_path / "a.csv.gz")
    wide_frame.to_csv(tmp_path / "a.zip")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "a.zip", "a.csv")
    for name in ("a.csv.gz", "a.zip", "a.tgz"):
        with pytest.raises(UserError, match="unpacked size exceeds"):
            read(tmp_path / name)


def test_remembered_options_read_a_newer_export(long_frame, wide_frame, write_file, assert_series_matches):
    def write_export(frame, name):
        return write_file(frame.assign(speed=1).to_csv(sep=";", decimal=",", date_format="%d/%m/%Y %H:%M"), name)

    explicit_options = ReadOptions(value_column="flow", freq="2h", aggregate="mean", null="zero", split="8:1:1")
    first = read(write_export(long_frame, "old.csv"), options=explicit_options)
    options = ReadOptions.from_json(json.loads(json.dumps(first.options.to_json())))
    assert options == first.options and options.split is None
    expected = wide_frame.mask(wide_frame == 0)[:24].astype(np.float32).astype(float).resample("2h").mean()
    assert_series_matches(
        read(write_export(long_frame[long_frame.time < "2024-01-12"], "new.csv"), options=options), expected
    )
    assert_series_matches(read(wide_frame[:24], options=options), expected)  # wide instead of long


def test_remembered_decimal_comma_is_ignored_in_comma_delimited_file(wide_frame, write_file):
    options = read(write_file(wide_frame.to_csv(sep=";", decimal=","))).options
    newer = write_file("time,a\n2024-01-01 00:00,64.375\n2024-01-01 01:00,61.125\n")
    assert read(newer, options=options).values.ravel().tolist() == [64.375, 61.125]


def test_wrong_sensor_column_exceeds_sparsity_limit():
    frame = pd.DataFrame({"time": pd.date_range("2024", periods=9000, freq="min"), "n": range(9000), "flow": 1})
    with pytest.raises(UserError, match="9,000 sensors"):
        read(frame, options=ReadOptions(sensor_column="n"))


def test_pandas_inputs_are_read_without_side_effects(wide_frame, assert_series_matches, capsys):
    before = wide_frame.copy()
    assert_series_matches(read(wide_frame.reset_index()), wide_frame)
    assert_series_matches(read(wide_frame.convert_dtypes()), wide_frame)
    assert_series_matches(read(wide_frame.to_period()), wide_frame)
    assert_series_matches(read(wide_frame.set_axis(wide_frame.index.astype(str))), wide_frame)
    assert_series_matches(read(wide_frame.North), wide_frame[["North"]])
    assert_series_matches(read(wide_frame[:1], options=ReadOptions(freq="1h")), wide_frame[:1])
    assert read(wide_frame.astype(np.float32), options=ReadOptions(null="zero")).named
    assert not read(pd.DataFrame(wide_frame.to_numpy(), wide_frame.index)).named
    pd.testing.assert_frame_equal(wide_frame, before)
    assert capsys.readouterr() == ("", "")


@HYPOTHESIS_SETTINGS
@given(
    seed=st.integers(0, 99),
    step=st.sampled_from(["30s", "5min", "1h", "1D", "7D"]),
    separator=st.sampled_from([",", ";", "\t", "|"]),
    decimal=st.sampled_from(".,"),
    is_long=st.booleans(),
)
def test_regular_table_round_trips(tmp_path_factory, seed, step, separator, decimal, is_long):
    rng = np.random.default_rng(seed)
    times = pd.date_range("2023-12-30", periods=30, freq=step, name="time")
    frame = pd.DataFrame(rng.normal(0, 900, (30, 3)).round(2), times, ["01", "1", "b c"])
    frame.iloc[rng.integers(1, 29, 5)] = np.nan
    table = frame.dropna().reset_index()
    table = table.melt("time", var_name="id") if is_long else table
    path = tmp_path_factory.mktemp("table") / "a.csv"
    table.sample(frac=1, random_state=seed).to_csv(path, sep=separator, decimal=decimal, index=False)
    series = read(path)
    assert (series.timeline.start, series.timeline.step) == (times[0], pd.Timedelta(step))
    assert series.sensors == tuple(frame.columns)
    np.testing.assert_array_equal(series.values[..., 0], frame.to_numpy(np.float32))


@settings(HYPOTHESIS_SETTINGS, max_examples=150)
@given(
    edits=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 25), st.text(',;"\n 0:-.é', max_size=3)), max_size=3)
)
def test_corrupted_csv_is_read_or_raises_user_error(tmp_path_factory, edits):
    text = "time,sensor,flow\n" + "".join(
        f"2024-01-01 0{index // 2}:00,{'ab'[index % 2]},{index}.5\n" for index in range(8)
    )
    for offset, length, replacement in edits:
        text = text[:offset] + replacement + text[offset + length :]
    path = tmp_path_factory.mktemp("corrupted") / "a.csv"
    path.write_text(text, encoding="utf-8")
    try:
        assert np.isfinite(read(path).values).any()
    except UserError as error:
        assert len(str(error)) < 1000
