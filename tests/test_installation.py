"""The wheel, the declared dependencies, and the messages for absent packages. Nothing here uses the network."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import basicts
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from basicts_ext import UserError
from basicts_ext.cli import demo
from basicts_ext.data.read import read
from basicts_ext.utils import dependencies

ROOT = Path(__file__).parents[1]
FORECAST_SCRIPT = """
import json, numpy, basicts_ext
from basicts_ext.config.loader import load_config

wave = 100 + 50 * numpy.sin(numpy.arange(24 * 22) * numpy.pi / 12)[:, None]
forecast = basicts_ext.Forecaster.from_pretrained(verbose=False).predict(wave[:-24], start="2024-01-01", freq="1h")
error = abs(forecast.point.to_numpy() - wave[-24:]).mean()
print(json.dumps([basicts_ext.__file__, error, load_config("baselines_configs/STOT/PEMS08.py").model_name]))
"""


def run_python(code, directory, *arguments, **variables):
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | variables
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_unpacked_wheel_forecasts_with_shipped_weights(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("basicts_ext", "baselines_configs"):  # a copy, because the build writes into its source directory
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    package_files = {path.relative_to(source).as_posix() for path in source.glob("basicts_ext/**/*.*")}
    build = run_python("from setuptools.build_meta import build_wheel; build_wheel('dist')", source)
    assert build.returncode == 0, build.stderr
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        assert package_files - set(wheel.namelist()) == set()
        wheel.extractall(site)

    process = run_python(FORECAST_SCRIPT, tmp_path, PYTHONPATH=str(site))
    assert process.returncode == 0, process.stderr
    package_path, error, model_name = json.loads(process.stdout)
    assert Path(package_path).is_relative_to(site) and model_name == "STOT"
    assert error < 3  # a constant forecast has 32


def find_imported_modules(directory):
    names = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {directory.name}


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize(
    ("directory", "extras"), [(ROOT / "basicts_ext", ["chronos", "tune"]), (Path(basicts.__file__).parent, [])]
)
def test_every_imported_package_is_declared(directory, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    providers = packages_distributions() | {"chronos": ["chronos-forecasting"]}
    modules = find_imported_modules(directory)
    undeclared = {name for name in modules if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))}
    assert "torch" in modules and undeclared == set()


@pytest.mark.parametrize(
    ("code", "status"), [("from basicts_ext.cli import main; main()", 2), ("from basicts_ext import Forecaster", 1)]
)
def test_absent_basicts_gives_install_command(code, status):
    process = run_python(f"import sys; sys.modules['basicts'] = None; {code}", ROOT, "models")
    message = process.stderr.splitlines()[-1]
    assert process.returncode == status and ("Traceback" in process.stderr) == (status == 1)
    assert "BasicTS is not installed" in message and message.endswith("--no-deps basicts==1.1.0")


@pytest.mark.parametrize(
    ("has_pip", "expected"), [(True, "/env/python -m pip install h5py"), (False, "uv pip install -p /env/python h5py")]
)
def test_install_command_uses_uv_without_pip(has_pip, expected, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/env/python")
    monkeypatch.setattr(dependencies, "find_spec", lambda name: has_pip)
    assert dependencies.format_install_command("h5py") == expected


def test_hdf5_without_h5py_names_the_package(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "speeds.h5").write_bytes(b"\x89HDF")
    with pytest.raises(UserError, match="HDF5 needs h5py"):
        read(tmp_path / "speeds.h5")


def test_demo_budget_counts_steps(run_cli, monkeypatch):
    configs = []
    monkeypatch.setattr(demo.launcher, "run_training", lambda cfg, *_: [configs.append(cfg)])
    monkeypatch.setattr(demo, "write_report", lambda *_: None)
    demo.run_demo(30, None, Path("report.html"))
    assert [cfg.minutes for cfg in configs] == [None] * len(configs)
    assert (configs[-1].model_name, configs[-1].num_steps, configs[-1].pretrain_steps) == ("STOT", 30, 10)
    assert run_cli("demo", "--steps=5", "--minutes=1")[::2] == (2, "Error: Give either --steps or --minutes.\n")
