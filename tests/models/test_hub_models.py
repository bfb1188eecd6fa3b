"""Real weights from the hub, against transformers."""

import huggingface_hub
import pytest
import torch
from needs import need
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlx import Decoding, RlxError, load_policy
from rlx.data.task import Task
from rlx.models.config import ModelConfig, PromptConfig
from rlx.models.prompts import encode_prompt
from rlx.models.source import pin_model
from rlx.models.tokenizer import decode, load_tokenizer

SMOLLM = ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct", architecture="llama")
GPT2 = ModelConfig(path="distilbert/distilgpt2", architecture="llama", prompt=PromptConfig(format="raw"))


def fetched(fetch, *arguments, **options):
    try:
        return fetch(*arguments, **options)
    except (RlxError, OSError) as error:
        need(False, f"needs a model from the hub: {error}")


def test_a_fetched_model_is_found_offline(monkeypatch):
    pinned = fetched(pin_model, GPT2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pin_model(GPT2) == pinned
    assert len(pinned.revision) == 40


def test_prompts_tokens_and_logprobs_equal_transformers():
    # transformers fetches first: it names each file, so it also works with a mirror that cannot list them.
    stock_tokenizer = fetched(AutoTokenizer.from_pretrained, SMOLLM.path)
    stock = fetched(AutoModelForCausalLM.from_pretrained, SMOLLM.path, dtype=torch.float32)
    pinned = pin_model(SMOLLM)
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = load_tokenizer(pinned.folder)
    prompt = encode_prompt(tokenizer, SMOLLM.prompt, Task(id=0, kind="text", messages=turns))
    assert prompt == stock_tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    policy, decoding = load_policy(pinned.folder), Decoding(max_new_tokens=12, temperature=0)
    completion, _ = policy.generate([prompt, prompt[-9:]], decoding)
    assert completion.stop_reason == "stop"
    assert decode(tokenizer, completion) == "The capital of France is Paris."

    with torch.no_grad():
        logits = stock(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        (scored,) = policy.logprobs([prompt], [completion], decoding)
    expected, likeliest = logits.log_softmax(-1).max(-1)
    assert completion.tokens == likeliest.tolist()
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
