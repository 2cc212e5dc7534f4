import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from basicts_ext.data.storage import store
from basicts_ext.data.windows import get_split_origins
from basicts_ext.report import common_plots
from basicts_ext.report.page import write_report
from basicts_ext.runs import launcher, model_file, results
from basicts_ext.utils.progress import ProgressReporter

MARKUP = "<img src=x>$\\frac$"


@pytest.fixture(scope="module")
def report_directory(make_tiny_config, synthetic_series, tmp_path_factory):
    report_directory = tmp_path_factory.mktemp("report")
    store.save_dataset(
        replace(synthetic_series, sensors=tuple(MARKUP + name for name in synthetic_series.sensors)),
        report_directory / "data",
    )
    for model in ("STOT", "MSSTDT"):
        launcher.run_training(
            make_tiny_config(model),
            report_directory / "data",
            report_directory / "runs" / model,
            ProgressReporter(quiet=True),
        )
    # A setting that differs between two runs appears in their variant names, so it must be escaped too.
    shutil.copytree(report_directory / "runs/STOT", report_directory / "runs" / "copy")
    config_path = report_directory / "runs/copy/config.json"
    config_path.write_text(config_path.read_text().replace('"encoder_from": null', '"encoder_from": "<img src=x>$^$"'))
    write_report(
        [report_directory / "runs"],
        report_directory / "data",
        report_directory / "report.html",
        ProgressReporter(quiet=True),
    )
    return report_directory


def test_report_has_every_plot_and_is_self_contained(report_directory):
    page = (report_directory / "report.html").read_text()
    common_headings = {
        "Error by step and hour",
        "Error by sensor",
        "Training",
        "Forecasts",
        "Fan charts",
        "Calibration",
        "Backtest by date",
    }
    model_headings = {"Reconstructions", "Transport and masks", "The scales&#39; forecasts", "Fusion weights"}
    assert set(re.findall(r'alt="(.*?)"', page)) == common_headings | model_headings
    assert all(text in page for text in ("<td>LastValue", "<td>SeasonalNaive", "(synthetic)", "&lt;img src=x&gt;"))
    assert {source[:22] for source in re.findall(r"<\w+ [^>]*(?:src|href)=\"?([^>]*)", page)} == {
        "data:image/png;base64,"
    }


def test_plotted_errors_match_the_test_mae(report_directory):
    model = model_file.load_model(report_directory / "runs/STOT")
    series = results.load_training_dataset(model, report_directory / "data")
    origins = get_split_origins(series, "test", 12)
    errors = model.compute_errors(series, origins)
    result = results.evaluate_run(
        report_directory / "runs/STOT", report_directory / "data", reporter=ProgressReporter(quiet=True)
    )
    assert float(errors.nanmean()) == pytest.approx(result["metrics"]["overall"]["MAE"], rel=1e-5)

    hours = (origins[:, None] + torch.arange(12)).numpy() % 24
    figure = common_plots.plot_error_by_step_and_hour({"STOT": result}, {"STOT": errors}, hours)
    expected = [np.nanmean(errors.numpy()[hours == hour]) for hour in range(24)]
    assert figure.axes[1].lines[0].get_ydata() == pytest.approx(expected, rel=1e-5)


def test_output_must_have_an_html_suffix(run_cli, report_directory):
    status, _, message = run_cli(
        "report", report_directory / "runs", "--output", report_directory / "runs/STOT/result.json"
    )
    assert status == 2 and ".html" in message


def test_browser_renders_every_plot_and_escapes_names(report_directory, tmp_path):
    browser_path, driver_path = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("Chromium or chromedriver is not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in ("--headless", "--disable-gpu", f"--user-data-dir={tmp_path}", *offline_flags, *root_flags):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        browser.get((report_directory / "report.html").as_uri())
        widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 2 + 3 * 6 and min(widths) >= 700
        assert "encoder_from=<img src=x>" in browser.find_element("tag name", "table").text
