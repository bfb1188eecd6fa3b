"""Real weights from the hub, against transformers."""

import huggingface_hub
import pytest
import torch
from needs import need
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlx import Decoding, RlxError, load_policy
from rlx.data.task import Task
from rlx.models.config import ModelConfig
from rlx.models.prompts import encode_prompt
from rlx.models.source import pin_model
from rlx.models.tokenizer import decode, load_tokenizer

SMOLLM = ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct", architecture="llama")


@pytest.fixture(scope="module")
def pinned():
    try:
        return pin_model(SMOLLM)
    except RlxError as error:
        need(False, f"needs a model from the hub: {error}")


def test_a_fetched_model_is_found_offline(pinned, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pin_model(SMOLLM) == pinned
    assert len(pinned.revision) == 40


def test_prompts_tokens_and_logprobs_equal_transformers(pinned):
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = load_tokenizer(pinned.folder)
    prompt = encode_prompt(tokenizer, SMOLLM.prompt, Task(id=0, kind="text", messages=turns))
    stock_tokenizer = AutoTokenizer.from_pretrained(pinned.folder)
    assert prompt == stock_tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    policy, decoding = load_policy(pinned.folder), Decoding(max_new_tokens=12, temperature=0)
    completion, _ = policy.generate([prompt, prompt[-9:]], decoding)
    assert completion.stop_reason == "stop"
    assert decode(tokenizer, completion) == "The capital of France is Paris."

    stock = AutoModelForCausalLM.from_pretrained(pinned.folder, dtype=torch.float32)
    with torch.no_grad():
        logits = stock(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        (scored,) = policy.logprobs([prompt], [completion], decoding)
    expected, likeliest = logits.log_softmax(-1).max(-1)
    assert completion.tokens == likeliest.tolist()
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
