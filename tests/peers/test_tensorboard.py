"""TensorBoard's own reader on a run's event files."""

import shutil

import host
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def test_each_step_shows_once_after_an_attempt_was_lost(tmp_path):
    out = tmp_path / "run"
    words = ["finetune", "--from", host.SAMPLES / "gpt2", "--data", host.SAMPLES / "tokens.npy", "--out", out]
    words += ["--steps", 140, "--seq", 4, "--batch", 2, "--save-every", 3]
    host.run(*words, "--stop-at", 5)
    shutil.rmtree(out / "step-00000005")
    host.run(*words, "--save-every", 0)

    events = EventAccumulator(str(out / "tensorboard"), size_guidance={"tensors": 0})
    events.Reload()
    records = host.metrics(out)
    for name in ["loss", "lr", "grad_norm"]:
        assert [event.step for event in events.Tensors(name)] == list(range(1, 141))
        shown = [make_ndarray(event.tensor_proto).item() for event in events.Tensors(name)]
        assert shown == pytest.approx([record[name] for record in records], rel=1e-6)
    assert all(make_ndarray(event.tensor_proto).item() > 0 for event in events.Tensors("tokens_per_second"))
