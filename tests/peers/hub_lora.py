"""sft with LoRA on real models from the hub, against peft."""

import adapters

WORDS = ["--steps", 8, "--batch", 2, "--lr", 1e-3]


def test_distilgpt2(tmp_path):
    adapters.check("distilbert/distilgpt2", tmp_path, *WORDS)


def test_smollm2(tmp_path):
    adapters.check("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, *WORDS, chat=True)
