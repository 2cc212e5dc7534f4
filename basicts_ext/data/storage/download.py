"""Opens data sets by name, and downloads a benchmark that is not stored yet."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from basicts_ext import __version__
from basicts_ext.data.catalog import CATALOG, Benchmark, PublishedFile
from basicts_ext.data.series import Series
from basicts_ext.data.storage import store
from basicts_ext.errors import UserError, make_unknown_name_error

TIMEOUT_SECONDS = (5, 20)  # (connect, read)
MAX_ATTEMPTS = 3
MAX_RETRY_DELAY_SECONDS = 60
USER_AGENT = f"basicts-ext/{__version__}"  # Zenodo has refused the default of requests


def open_dataset(name: str, root: Path, download: bool = True) -> Series:
    """Load the data set `root/name`. If it is a benchmark that is not stored yet, download it first."""
    if store.dataset_exists(name, root):
        return store.load_dataset(name, root)
    if name in CATALOG and CATALOG[name].files and not download:
        raise UserError(f"{name} is not in {root} yet. Download it with: basicts data fetch {name}")
    if name in CATALOG:
        return download_benchmark(name, root)
    if name == "Synthetic":
        raise UserError(f"There is no data set 'Synthetic' in {root}. Make it with: basicts data simulate")
    raise make_unknown_name_error("data set", name, [*CATALOG, *store.list_dataset_names(root)])


def download_benchmark(name: str, root: Path, overwrite: bool = False) -> Series:
    """Download a benchmark, verify its checksums and store it in `root`. A failure leaves no files."""
    from basicts_ext.data.read import read  # the readers are slow to import, and most runs need none

    if name not in CATALOG:
        raise make_unknown_name_error("benchmark", name, CATALOG)
    benchmark = CATALOG[name]
    store.check_name_available(name, root, overwrite)
    if not benchmark.files:
        raise UserError(f"{name} is not in {root}, and has no download URL. {benchmark.format_import_instructions()}")
    with tempfile.TemporaryDirectory(prefix="basicts-") as temp_directory:
        readings_path, graph_path, *_ = [
            _download_file(benchmark, file, Path(temp_directory)) for file in benchmark.files
        ]
        series = read(readings_path, graph_path, name=name)
    store.save_dataset(series, root, overwrite)
    return series


def _download_file(benchmark: Benchmark, file: PublishedFile, directory: Path) -> Path:
    """Download and verify `file`. Retry an interrupted or corrupt transfer, but fail fast on an unreachable server."""
    import pooch
    import requests

    path = directory / file.name
    downloader = pooch.HTTPDownloader(
        progressbar=True, chunk_size=2**16, timeout=TIMEOUT_SECONDS, headers={"User-Agent": USER_AGENT}
    )
    delay_seconds: float | None = 0
    for attempt in range(MAX_ATTEMPTS):
        if delay_seconds is None:
            break
        if delay_seconds:
            print(f"Retrying {file.name} in {delay_seconds:.0f} s.", file=sys.stderr)
            time.sleep(delay_seconds)
        try:
            downloader(f"{benchmark.base_url}/{file.name}", str(path), None)
            if file.verify_checksum(path):
                return path
            cause, delay_seconds = "its checksum does not match the published one", 0
        except requests.RequestException as error:
            cause, delay_seconds = _classify_request_error(error, attempt)
    raise UserError(f"Could not download {file.name}: {cause}. {benchmark.format_import_instructions()}")


def _classify_request_error(error: Any, attempt: int) -> tuple[str, float | None]:
    """Return a description of the failed request, and the seconds to wait before a retry, or None if it cannot help."""
    from requests.exceptions import ProxyError, SSLError
    from urllib3.exceptions import MaxRetryError, ReadTimeoutError

    if isinstance(error, ProxyError) or getattr(error.response, "status_code", None) == 407:
        return "the proxy cannot be reached or refused the request (check HTTPS_PROXY and NO_PROXY)", None
    if error.response is not None:
        cause = f"the server returned HTTP {error.response.status_code}"
        if error.response.status_code < 500 and error.response.status_code != 429:
            return cause, None
        delay_seconds = _parse_retry_after(error.response.headers.get("Retry-After", ""), default_seconds=2**attempt)
        if delay_seconds > MAX_RETRY_DELAY_SECONDS:
            return f"{cause}, with a Retry-After of {delay_seconds:.0f} s. Try again then", None
        return cause, delay_seconds
    if error.request is not None and any(
        isinstance(argument, MaxRetryError | ReadTimeoutError) for argument in error.args
    ):
        if isinstance(error, SSLError):
            advice = "If your network inspects TLS, set REQUESTS_CA_BUNDLE to its certificate"
            return f"the TLS connection failed ({getattr(error.args[0], 'reason', error)}). {advice}", None
        return "the server cannot be reached", None
    return "the transfer was interrupted", 0


def _parse_retry_after(header: str, default_seconds: float) -> float:
    """Parse a number of seconds or an HTTP date."""
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    try:
        return Retry().parse_retry_after(header)
    except InvalidHeader:
        return default_seconds
