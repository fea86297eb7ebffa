"""Runs sft with LoRA, and compares its validation loss with what peft and transformers make of its exports."""

import json

import host
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

RECORDS = (host.ROOT / "examples/ferry-questions.jsonl").read_text().splitlines()


def answer_loss(model, tokenizer, records, chat):
    """The mean loss of the answers' tokens, worked out without moonshard."""
    total = count = 0
    for record in records:
        if chat:
            question = [{"role": "user", "content": record["prompt"]}]
            prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        else:
            prompt = record["prompt"]
        start = len(tokenizer.encode(prompt))
        ids = torch.tensor(tokenizer.encode(prompt + record["completion"] + tokenizer.eos_token))
        with torch.no_grad():
            logits = model.eval()(ids[None, :-1]).logits[0, start - 1 :]
        total += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        count += len(ids) - start
    return total / count


def check(base, folder, *words, chat=False, ranks=2):
    """`base` is a folder or hub name."""
    held_out = [json.loads(line) for line in RECORDS[-8:] if "prompt" in line]
    (folder / "train.jsonl").write_text("\n".join(RECORDS[:-8]))
    (folder / "held.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    out, address = folder / "run", "hf://" + base if isinstance(base, str) else base
    host.run(
        "sft", "--from", address, "--data", folder / "train.jsonl", "--eval-data", folder / "held.jsonl", "--out", out,
        "--precision", "fp32", "--lora-rank", 4, "--warmup", 1, *words,
        ranks=ranks, env={"MOONSHARD_CACHE": str(folder / "cache")},
    )
    losses = [line["eval_loss"] for line in host.metrics(out) if "eval_loss" in line]
    before, after = losses[0], min(losses[1:])
    assert after < before - 0.05

    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.eos_token = tokenizer.eos_token or "<|endoftext|>"
    assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    theirs = {"before": answer_loss(model, tokenizer, held_out, chat)}
    model = PeftModel.from_pretrained(model, out / "adapter")
    theirs["adapter"] = answer_loss(model, tokenizer, held_out, chat)
    # The merged export has the original's dtype, so its reference is peft's own merge, rounded to that.
    exported = AutoModelForCausalLM.from_pretrained(out / "hf", dtype="auto")
    model = model.merge_and_unload()
    for weight in model.parameters():
        weight.data = weight.data.to(exported.dtype).float()
    theirs["their merge"] = answer_loss(model, tokenizer, held_out, chat)
    exported = AutoModelForCausalLM.from_pretrained(out / "hf", dtype=torch.float32)
    theirs["our merge"] = answer_loss(exported, tokenizer, held_out, chat)
    print(f"{base}: ours {before:.6f} to {after:.6f}; theirs {theirs}")
    assert abs(theirs["before"] - before) < 1e-3
    assert abs(theirs["adapter"] - after) < 1e-3
    assert abs(theirs["our merge"] - theirs["their merge"]) < 1e-3
