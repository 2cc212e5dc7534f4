"""The examples of docs/extending.md."""

import json
import re
from pathlib import Path

import pytest
import torch

from basicts_ext.runs import model_file

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.DOTALL)


@pytest.fixture
def run_example(run_cli, isolated_registry):
    """Trains the example that contains `marker`, and returns its result and its loaded model."""

    def run(marker, **settings):
        (example,) = [example for example in EXAMPLES if marker in example]
        Path("example.py").write_text(example)
        assignments = [f"--set={key}={value}" for key, value in ({"num_steps": 5, "validations": 1} | settings).items()]
        status, output, log = run_cli(
            "run", "-c", "example.py", "--dataset=Synthetic", "--out=run", "--json", *assignments
        )
        assert status == 0, log
        assert (
            json.loads(run_cli("eval", "run", "-c", "example.py", "--json")[1])["metrics"]
            == json.loads(output)["metrics"]
        )
        return json.loads(output), model_file.load_model(Path("run"))

    return run


def get_changed_sensors(model, series, change_batch):
    origins = torch.tensor([600])
    batch = model.build_windows(model.scale_series(series), origins).get_batch(origins)
    before = model.predict(batch).point
    change_batch(batch)
    return (model.predict(batch).point != before).any(1).flatten().tolist()


def test_linear_model(run_example):
    result, _ = run_example("class Linear")
    assert (result["model"], result["parameters"]) == ("Linear", 12 * 12 + 12)


def test_graph_model_reads_the_stored_graph_and_the_calendar(run_example, synthetic_series):
    _, model = run_example("class GraphMLP")
    reads_sensor_2 = synthetic_series.graph.toarray()[:, 2] > 0
    reads_sensor_2[2] = True
    assert 1 < reads_sensor_2.sum() < 5
    assert get_changed_sensors(model, synthetic_series, lambda b: b["inputs"][:, :, 2].add_(1)) == list(reads_sensor_2)
    assert all(get_changed_sensors(model, synthetic_series, lambda b: b["inputs_timestamps"].add_(0.25)))


@pytest.mark.parametrize(
    ("marker", "parameter"), [("class GRUBackbone", "gru.weight_hh_l1"), ('"STID"', "time_in_day")]
)
def test_backbone_trains_under_the_encoder(marker, parameter, run_example, get_tiny_settings, train_tiny_model):
    result, model = run_example(marker, **get_tiny_settings("STOT"))
    assert result["seconds"]["pretrain"] > 0
    settings = {key: model.settings[key] for key in ("backbone", "backbone_params")}
    untrained = train_tiny_model("STOT", lr=0, muon_lr=0, **settings).model.predictor.backbone.state_dict()
    trained = model.network.predictor.backbone.state_dict()
    (name,) = [name for name in trained if parameter in name]
    assert not torch.equal(trained[name], untrained[name])


def test_two_phase_model_is_pretrained(run_example):
    run_example("class Bottleneck", pretrain_steps=100, validations=4)
    losses = [row["loss"] for row in json.loads(Path("run/history.json").read_text()) if row["phase"] == "pretrain"]
    assert losses[-1] < 0.7 * losses[0]
