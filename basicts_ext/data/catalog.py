"""The published benchmarks: shapes, timelines, download URLs and checksums."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from basicts_ext.data.series import Series, compute_split_bounds, compute_values_digest
from basicts_ext.data.timeline import Timeline

_ASTGNN_URL = "https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data"
_ZENODO_URL = "https://zenodo.org/records/5724362/files"
_PDFORMER_URL = "https://github.com/BUAABIGSCity/PDFormer"


@dataclass(frozen=True)
class PublishedFile:
    name: str
    checksum: str  # "md5:..." or "git:...", the id of a git blob

    def verify_checksum(self, path: Path) -> bool:
        algorithm, expected = self.checksum.split(":")
        digest = hashlib.new("md5" if algorithm == "md5" else "sha1", usedforsecurity=False)
        if algorithm == "git":
            digest.update(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest() == expected


@dataclass(frozen=True)
class Benchmark:
    name: str
    step_count: int
    sensor_count: int
    step: str
    start: str | None  # None if only the data files contain it
    split: str
    channels: tuple[str, ...]
    base_url: str
    files: tuple[PublishedFile, ...] = ()  # readings, graph, then auxiliary files; empty for a manual download
    grid: tuple[int, int] | None = None
    shifts: tuple[tuple[int, int], ...] = ()
    digest: str | None = None  # SHA-256 of the values, if known

    @property
    def zero_is_missing(self) -> bool:
        return self.grid is None

    @property
    def timeline(self) -> Timeline | None:
        return None if self.start is None else Timeline(self.start, self.step, self.shifts)

    def find_differences(self, series: Series, is_source_verified: bool = True) -> list[str]:
        """List how `series` differs from this benchmark. `is_source_verified` applies only if `digest` is None."""
        timeline = self.timeline or Timeline(series.timeline.start, self.step)
        expected_shape = (self.step_count, self.sensor_count, len(self.channels))
        if series.values.shape != expected_shape or series.grid != self.grid:
            return ["it is {} x {} x {}, not {} x {} x {}".format(*series.values.shape, *expected_shape)]
        checks = {
            "its times differ": series.timeline == timeline,
            f"its split is not {self.split}": series.bounds == compute_split_bounds(self.step_count, self.split),
            "it differs in whether zeros are missing": series.zero_is_missing == self.zero_is_missing,
            "it is synthetic": not series.synthetic,
            "its values differ": self.digest is None or compute_values_digest(series.values) == self.digest,
        }
        if self.digest is None and self.files:
            checks[f"its source is not the unmodified published {self.files[0].name}"] = is_source_verified
        return [difference for difference, passed in checks.items() if not passed]

    def format_import_instructions(self) -> str:
        if not self.files:
            return (
                f"Download the LibCity files of {self.name} manually, from the links in the README of {self.base_url}, "
                f"then run:\n  basicts data import {self.name}.grid --name {self.name}"
            )
        urls = "".join(f"  {self.base_url}/{file.name}\n" for file in self.files)
        return (
            f"Put these files in one directory:\n{urls}then run:\n"
            f"  basicts data import {self.files[0].name} --name {self.name} --graph {self.files[1].name}"
        )


def _make_pems_benchmark(
    name: str, step_count: int, sensor_count: int, start: str, *blob_ids: str, digest: str | None = None
) -> Benchmark:
    files = [
        PublishedFile(f"{name}.{suffix}", f"git:{blob_id}")
        for suffix, blob_id in zip(("npz", "csv", "txt"), blob_ids, strict=False)
    ]
    base_url = f"{_ASTGNN_URL}/{name}"
    return Benchmark(
        name, step_count, sensor_count, "5min", start, "6:2:2", ("flow",), base_url, tuple(files), digest=digest
    )


def _make_speed_benchmark(
    name: str,
    step_count: int,
    sensor_count: int,
    start: str,
    readings_md5: str,
    graph_md5: str,
    shifts: tuple[tuple[int, int], ...] = (),
) -> Benchmark:
    files = PublishedFile(f"{name}.csv", f"md5:{readings_md5}"), PublishedFile(f"adj_mx_{name}.pkl", f"md5:{graph_md5}")
    return Benchmark(
        name, step_count, sensor_count, "5min", start, "7:1:2", ("speed",), _ZENODO_URL, files, shifts=shifts
    )


def _make_grid_benchmark(name: str, step_count: int, row_count: int, column_count: int, step: str) -> Benchmark:
    channels = ("inflow", "outflow")
    return Benchmark(
        name,
        step_count,
        row_count * column_count,
        step,
        None,
        "7:1:2",
        channels,
        _PDFORMER_URL,
        grid=(row_count, column_count),
    )


CATALOG = {
    benchmark.name: benchmark
    for benchmark in (
        _make_pems_benchmark(
            "PEMS03", 26208, 358, "2018-09-01",
            "b4487154fc9611a3bf9856b0aad34efa610ea8ae", "00dec00c904e85045f41fd5325eccbbbdf30e70d",
            "4d5aacb57797d3d701a890e7a91d2f7458646531",
        ),
        _make_pems_benchmark(
            "PEMS04", 16992, 307, "2018-01-01",
            "a1a39eac4b86963b1ac22874fd1cc693eb642cd2", "2569623e29fa9685ae230246a20f31741ee6cf01",
        ),
        _make_pems_benchmark(
            "PEMS07", 28224, 883, "2017-05-01",
            "28c547f80eb8804d3e378168c80f77f82db2680a", "0a5a3bb0b5a1510fbe424fe7887f31ea2e178fbc",
        ),
        _make_pems_benchmark(
            "PEMS08", 17856, 170, "2016-07-01",
            "f5f3e84a00417573aa8487fe1e9e8cd13c6026c8", "cf11bea3ff4229d2d900fdcf1085828d25429c88",
            digest="cd9b8619e61585aab27a15f13ad3831f0828d0021b800e08dfab7dbbc7c7667e",
        ),
        _make_speed_benchmark(
            "METR-LA", 34272, 207, "2012-03-01",
            "7c463fcbd28ecc6c9cd93e1ca120aaaa", "55996dfce3e39cc981e6e42e3f427da8",
        ),
        _make_speed_benchmark(
            "PEMS-BAY", 52116, 325, "2017-01-01",
            "c8dea58987a5882e946217c22fdb8256", "55d25daceac847312b7748c59ded6f77",
            shifts=((20184, 3600),),  # the published rows skip 02:00-02:55 on 2017-03-12
        ),
        _make_grid_benchmark("NYCTaxi", 17520, 15, 5, "30min"),
        _make_grid_benchmark("CHIBike", 4416, 15, 18, "30min"),
        _make_grid_benchmark("T-Drive", 3600, 32, 32, "1h"),
    )
}  # fmt: skip
