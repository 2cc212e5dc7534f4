"""Benchmark downloads, against a local HTTP server."""

import hashlib
import io
import socket
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from basicts_ext.data.catalog import CATALOG, PublishedFile
from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.storage import download, store
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.errors import UserError

ARRAY = np.arange(1.0, 301).reshape(50, 2, 3)
EDGES = b"from,to,cost\n0,1,5.5\n"


@pytest.fixture
def delays(monkeypatch):
    """Records the seconds that the downloader sleeps, instead of sleeping."""
    recorded = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.fixture
def benchmark_server(monkeypatch, delays):
    """Serves a small PEMS04 locally and yields (faults, contents). Each request consumes one entry of `faults`."""
    buffer = io.BytesIO()
    np.savez(buffer, data=ARRAY)
    contents, faults = {"PEMS04.npz": buffer.getvalue(), "PEMS04.csv": EDGES}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, fault = contents[self.path[1:]], faults.pop(0) if faults else None
            fault, retry_after = fault if isinstance(fault, tuple) else (fault, None)
            status = fault if isinstance(fault, int) else 200
            self.send_response(status if self.headers["User-Agent"].startswith("basicts-ext/") else 403)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"truncated": body[:9], "corrupt": body[::-1]}.get(fault, body))

        def log_message(self, *_):
            pass

    files = tuple(PublishedFile(name, f"md5:{hashlib.md5(body).hexdigest()}") for name, body in contents.items())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        benchmark = replace(CATALOG["PEMS04"], step_count=50, sensor_count=2, base_url=base_url, files=files)
        monkeypatch.setitem(CATALOG, "PEMS04", benchmark)
        yield faults, contents
        server.shutdown()


@pytest.mark.parametrize("faults", [[], ["truncated", 503], ["corrupt"]])
def test_missing_benchmark_is_downloaded(faults, benchmark_server, tmp_path):
    benchmark_server[0].extend(faults)
    assert open_dataset("PEMS04", tmp_path).is_benchmark
    stored = store.load_dataset("PEMS04", tmp_path)
    np.testing.assert_array_equal(stored.values, ARRAY[..., :1])
    assert stored.is_benchmark and stored.graph.nnz == 1


@pytest.mark.parametrize(
    ("faults", "cause"), [([404], "404"), (["corrupt"] * 3, "checksum"), (["truncated"] * 3, "interrupted")]
)
def test_failed_download_leaves_no_files(faults, cause, benchmark_server, tmp_path):
    benchmark_server[0].extend(faults)
    with pytest.raises(UserError, match=cause):
        open_dataset("PEMS04", tmp_path)
    assert not any(tmp_path.iterdir())


def test_unreachable_server_error_lists_manual_steps(benchmark_server, monkeypatch, tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        base_url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        monkeypatch.setitem(CATALOG, "PEMS04", replace(CATALOG["PEMS04"], base_url=base_url))
        with pytest.raises(UserError, match="cannot be reached") as error:
            open_dataset("PEMS04", tmp_path)
    assert f"{base_url}/PEMS04.csv" in str(error.value) and "data import PEMS04.npz --name PEMS04" in str(error.value)


def test_retry_after_is_honoured(benchmark_server, delays, tmp_path):
    benchmark_server[0].extend([(429, "7"), (503, formatdate(time.time() + 40, usegmt=True)), None, 429, (503, "soon")])
    assert open_dataset("PEMS04", tmp_path).is_benchmark
    assert delays == [7, pytest.approx(35, abs=5), 1, 2]


def test_long_retry_after_is_reported_without_waiting(benchmark_server, delays, tmp_path):
    benchmark_server[0].append((429, "3600"))
    with pytest.raises(UserError, match="HTTP 429, with a Retry-After of 3600 s"):
        open_dataset("PEMS04", tmp_path)
    assert not delays


def test_tls_error_is_named(monkeypatch, tmp_path):
    def reply_in_plain_text():
        with listener.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reply_in_plain_text, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        base_url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setitem(CATALOG, "PEMS04", replace(CATALOG["PEMS04"], base_url=base_url))
        with pytest.raises(UserError, match=r"TLS connection failed.*REQUESTS_CA_BUNDLE"):
            open_dataset("PEMS04", tmp_path)


def test_proxy_error_is_named(benchmark_server, monkeypatch, tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        monkeypatch.delenv("no_proxy")
        monkeypatch.delenv("NO_PROXY", raising=False)
        with pytest.raises(UserError, match=r"proxy.*HTTPS_PROXY"):
            open_dataset("PEMS04", tmp_path)


def test_is_benchmark_requires_published_content(benchmark_server, tmp_path):
    path = tmp_path / "copy.npz"
    path.write_bytes(benchmark_server[1]["PEMS04.npz"])
    directory = store.save_dataset(read(path, name="PEMS04"), tmp_path)
    assert store.load_dataset("PEMS04", tmp_path).is_benchmark
    for overrides in ({"split": "7:1:2"}, {"start": "2018-01-02"}, {"null": "nan"}, {"value_column": "1"}):
        assert not read(path, options=ReadOptions(**overrides), name="PEMS04").is_benchmark
    assert not read(ARRAY, name="PEMS04").is_benchmark
    np.save(directory / "test_data.npy", np.load(directory / "test_data.npy") + 1)
    assert not store.load_dataset("PEMS04", tmp_path).is_benchmark


def test_git_blob_checksum_is_verified(tmp_path):
    (tmp_path / "a").write_bytes(b"hello\n")
    assert PublishedFile("a", "git:ce013625030ba8dba906f756967f9e9ca394464a").verify_checksum(tmp_path / "a")


@pytest.mark.parametrize(("name", "message"), [("METRLA", "Did you mean 'METR-LA'"), ("CHIBike", "manually")])
def test_unknown_or_manual_benchmark_is_rejected(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_dataset(name, tmp_path)
