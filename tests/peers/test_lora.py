"""sft with LoRA on tiny models, against peft."""

import shutil

import adapters
import host
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

TINY = host.ROOT / "examples/tiny-model"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_peft_and_transformers_agree_with_the_exports(family, tmp_path):
    torch.manual_seed(1)
    if family == "gpt2":
        config = GPT2Config(vocab_size=384, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        model = GPT2LMHeadModel(config)
    else:
        model = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, tmp_path / "base")
    adapters.check(tmp_path / "base", tmp_path, "--steps", 10, "--lr", 1e-2)
