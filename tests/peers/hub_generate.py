"""Greedy generation against transformers, on real GPT-2."""

import json

import host
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, NEW_TOKENS = "openai-community/gpt2", 24
PROMPTS = ["The ferry left the harbour at", "Hello", "def main():\n    print(", "In 1969, two people walked on the"]
RECIPE = """
local ms = require "moonshard"
local args = ms.args { { "from" }, { "prompts" }, { "count", default = 1 }, { "tensor", default = 1 } }
local source = ms.open(args.from)
local mesh = ms.mesh { shard = -1, tensor = args.tensor }
local model = ms.model(ms.models.from(source), { mesh = mesh, precision = "fp32", inference = true })
model:load(source)
ms.print(ms.json.encode(model:generate(ms.json.decode(args.prompts), { temperature = 0, max_tokens = args.count })))
"""


@pytest.fixture(scope="module")
def expected():
    """Each prompt's tokens, with the tokens and log-probabilities that transformers gives for it alone."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    cases = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(
            **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        ids = inputs["input_ids"][0].tolist()
        logprobs = [logits[0].log_softmax(-1).max().item() for logits in output.logits]
        cases.append((ids, output.sequences[0, len(ids) :].tolist(), logprobs))
    return cases


@pytest.mark.parametrize("tensor", [1, 2])
def test_greedy_output_equals_transformers(expected, tensor, tmp_path):
    recipe = tmp_path / "generate.lua"
    recipe.write_text(RECIPE)
    prompts = json.dumps([ids for ids, _, _ in expected])
    words = ["--from", f"hf://{NAME}", "--prompts", prompts, "--count", NEW_TOKENS, "--tensor", tensor]
    results = json.loads(host.run(recipe, *words, ranks=tensor).splitlines()[-1])
    for result, (_, tokens, logprobs) in zip(results, expected, strict=True):
        assert result["tokens"] == tokens
        assert result["logprobs"] == pytest.approx(logprobs, abs=1e-3)
