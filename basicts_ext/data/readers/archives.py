"""Expands paths, directories, glob patterns and archives to a flat list of files. Archives are unpacked in memory."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from basicts_ext.data.limits import check_unpacked_size
from basicts_ext.errors import UserError

# Keyed by magic number, not suffix: browsers may decompress a download without renaming it.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DECOMPRESSED_SUFFIXES = {".gz": "", ".bz2": "", ".xz": "", ".zst": "", ".tgz": ".tar"}
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".parquet", ".pq", ".feather")
ARRAY_SUFFIXES = (".npy", ".npz")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
LIBCITY_SUFFIXES = (".grid", ".dyna", ".geo", ".rel")
_CORRUPT_FILE_ERRORS = (
    *(OSError, EOFError, ValueError, KeyError, SyntaxError, MemoryError, RuntimeError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException),
)


@dataclass(frozen=True)
class InputFile:
    name: str  # without the compression suffix
    content: Path | bytes

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    @property
    def stem(self) -> str:
        return Path(self.name).stem

    def open(self) -> IO[bytes]:
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)

    def read(self) -> bytes:
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content

    def find_sibling(self, name: str) -> "InputFile | None":
        """Return the file `name` in the same directory, or None if it does not exist."""
        path = self.content.with_name(name) if isinstance(self.content, Path) else None
        return InputFile(str(path), path) if path and path.is_file() else None


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Prefix a UserError with the file `name`, and convert library errors for a corrupt file to UserError."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{name}: {error}") from error
    except _CORRUPT_FILE_ERRORS as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UserError(
            f"{name} cannot be read. It may be damaged, truncated or in another format ({cause})."
        ) from error


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def collect_files(sources: Iterable[str | os.PathLike]) -> list[InputFile]:
    paths = dict.fromkeys(path for source in sources for path in _expand_path(Path(source).expanduser()))
    files: list[InputFile] = []
    unpacked_bytes = 0
    for path in paths:
        with translate_read_errors(str(path)):
            check_unpacked_size(size := path.stat().st_size)
            if size == 0 and path.is_file():
                raise UserError("The file is empty.")
            content = path if path.is_file() else path.read_bytes()  # a pipe can be read only once
            unpacked = _unpack_file(InputFile(str(path), content), unpacked_bytes)
        unpacked_bytes += sum(len(file.content) for file in unpacked if isinstance(file.content, bytes))
        files += unpacked
    return files


def check_zip_size(file: InputFile) -> None:
    """Check the unpacked size of a zip container, such as a workbook or an .npz file."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        check_unpacked_size(sum(member.file_size for member in archive.infolist()))


def make_natural_sort_key(text: str) -> list[Any]:
    """Return a sort key that orders S2 before S10."""
    return [(int(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", text))]


def _expand_path(path: Path) -> list[Path]:
    if path.is_dir():
        names = _select_data_files(child.name for child in path.iterdir() if child.is_file())
        return [path / name for name in names]
    if path.exists():
        return [path]
    if matches := glob.glob(str(path)):  # noqa: PTH207 (the pattern may be absolute)
        return [Path(match) for match in sorted(matches, key=make_natural_sort_key)]
    raise UserError(f"There is no file {path}.")


def _select_data_files(names: Iterable[str]) -> list[str]:
    """Select the data files among `names`, skipping READMEs, hidden files, editor lock files and macOS metadata."""
    visible = sorted(
        (name for name in names if not re.search(r"(^|/)(\.[^./]|~\$|__MACOSX)", name)), key=make_natural_sort_key
    )
    data_suffixes = (
        *TABLE_SUFFIXES,
        *ARRAY_SUFFIXES,
        *HDF5_SUFFIXES,
        *LIBCITY_SUFFIXES,
        *_DECOMPRESSED_SUFFIXES,
        ".zip",
        ".pkl",
        "config.json",
    )
    selected = [name for name in visible if name.lower().endswith(data_suffixes)]
    if selected := selected or [name for name in visible if Path(name).suffix.lower() in (".txt", ".dat", "")]:
        return selected
    raise UserError(
        f"The directory or archive contains no data files ({', '.join(TABLE_SUFFIXES + ARRAY_SUFFIXES)}, etc.)."
    )


def _unpack_file(file: InputFile, unpacked_bytes: int) -> list[InputFile]:
    """Decompress `file` and extract its members. `unpacked_bytes` from earlier files count towards the limit."""
    file = _decompress_file(file, unpacked_bytes)
    if file.suffix not in (".zip", ".tar"):
        return [file]
    members = []
    for member in (
        _iter_zip_members(file, unpacked_bytes) if file.suffix == ".zip" else _iter_tar_members(file, unpacked_bytes)
    ):
        members.append(_decompress_file(member, unpacked_bytes))
        unpacked_bytes += len(members[-1].read())
    return members


def _decompress_file(file: InputFile, unpacked_bytes: int) -> InputFile:
    name = (
        file.name[: -len(file.suffix)] + _DECOMPRESSED_SUFFIXES[file.suffix]
        if file.suffix in _DECOMPRESSED_SUFFIXES
        else file.name
    )
    with file.open() as compressed:
        header = compressed.read(8)
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, header)), None)
        if decompress is None:
            return InputFile(name, file.content)
        compressed.seek(0)
        content, stream = io.BytesIO(), decompress(compressed)
        while block := stream.read(2**24):
            content.write(block)
            check_unpacked_size(unpacked_bytes + content.tell())
    return InputFile(name, content.getvalue())


def _iter_zip_members(file: InputFile, unpacked_bytes: int) -> Iterator[InputFile]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = _select_data_files(member.filename for member in archive.infolist() if not member.is_dir())
        check_unpacked_size(unpacked_bytes + sum(archive.getinfo(name).file_size for name in names))
        for name in names:
            yield InputFile(f"{file.name}/{name}", archive.read(name))


def _iter_tar_members(file: InputFile, unpacked_bytes: int) -> Iterator[InputFile]:
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        members = {member.name: member for member in archive if member.isfile()}
        check_unpacked_size(unpacked_bytes + sum(member.size for member in members.values()))
        for name in _select_data_files(members):
            if content := archive.extractfile(members[name]):
                yield InputFile(f"{file.name}/{name}", content.read())
