"""Our tokenizer and chat templates against tokenizers and transformers, on small tokenizers trained here."""

import pytest
import tokenizing

CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nAnswer briefly.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LLAMA3 = (
    "<|begin_of_text|>{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)


@pytest.mark.parametrize("style", tokenizing.STYLES)
def test_strings_encode_and_decode_as_in_the_library(style, tmp_path):
    tokenizing.check_strings(tokenizing.train(style, tmp_path), tmp_path, tmp_path, 1500)


@pytest.mark.parametrize("style", tokenizing.STYLES)
def test_a_file_read_in_parts_gives_the_ids_of_its_whole_text(style, tmp_path):
    tokenizing.check_file(tokenizing.train(style, tmp_path), tmp_path, tmp_path, 600)


@pytest.mark.parametrize(
    ("style", "source", "name", "ending"),
    [("qwen2", CHATML, "chatml", "<|im_end|>"), ("llama3", LLAMA3, "llama3", "<|eot_id|>")],
    ids=["chatml", "llama3"],
)
def test_templates_match_apply_chat_template(style, source, name, ending, tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    monkeypatch.setenv("MOONSHARD_CACHE", str(tmp_path / "cache"))
    trained = tokenizing.train(style, tmp_path)
    reference = PreTrainedTokenizerFast(tokenizer_object=trained, chat_template=source, eos_token=ending)
    reference.save_pretrained(tmp_path / "saved")
    tokenizing.check_chat(reference, tmp_path / "saved", tmp_path, name, ending)
