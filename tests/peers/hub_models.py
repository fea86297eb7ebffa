"""Real models against transformers, on real text."""

import host
import numpy as np
import pytest
import torch
import training
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, BATCH, SEQ, LR = 3, 2, 64, 1e-4


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_loss_training_and_export(name, tmp_path):
    text = (host.ROOT / "examples/ferry.txt").read_text()
    ids = AutoTokenizer.from_pretrained(name)(text)["input_ids"][: BATCH * SEQ + 1]
    # An epoch is one batch, so each update's loss is on the same tokens.
    tokens = tmp_path / "tokens.npy"
    np.save(tokens, np.array(ids, dtype=np.int32))

    def loss_of(model):
        with torch.no_grad():
            return training.loss_of(model.eval(), tokens, 0, BATCH, SEQ).item()

    expected = loss_of(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    losses, _ = training.in_moonshard(f"hf://{name}", tokens, tmp_path / "run", STEPS, BATCH, SEQ, LR, ranks=2)
    exported = tmp_path / "run/hf"
    after = loss_of(training.load(exported))
    ours, _ = training.in_moonshard(exported, tokens, tmp_path / "again", 1, BATCH, SEQ, LR)
    print(f"{name}: first loss {losses[0]:.6f}, transformers {expected:.6f}; export {ours[0]:.6f}, {after:.6f}")

    assert losses[0] == pytest.approx(expected, abs=1e-3)
    assert losses == sorted(losses, reverse=True) and after < expected - 0.5
    assert ours[0] == pytest.approx(after, abs=1e-3)
    assert AutoTokenizer.from_pretrained(exported)(text)["input_ids"][: len(ids)] == ids
