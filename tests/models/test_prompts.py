import json

import pytest
from models.specimens import as_published, lively_model
from tokenizers import pre_tokenizers

from rlx import Completion, RlxError
from rlx.data.task import Task
from rlx.models.config import Instructions, PromptConfig
from rlx.models.prompts import encode_prompt, encode_solution
from rlx.models.tokenizer import decode, load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(as_published(lively_model(tmp_path_factory.mktemp("model"))))


def ask(question, kind="text", **fields):
    return Task(id=0, kind=kind, messages=[{"role": "user", "content": question}], **fields)


def prompt_text(tokenizer, task, **settings):
    return tokenizer.decode(encode_prompt(tokenizer, PromptConfig(**settings), task))


@pytest.mark.parametrize("style", ["chatml", "chat_template"])
def test_chat_formats(tokenizer, style):
    task = ask("Is {x} in {{ π }} or {question}?", "math", prefix="Well,")
    instructions = Instructions(math="{question} Use \\boxed{}.")
    assert prompt_text(tokenizer, task, format=style, system="Be brief.", instructions=instructions) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nIs {x} in {{ π }} or {question}? Use \\boxed{}.<|im_end|>\n"
        "<|im_start|>assistant\nWell,"
    )


def test_a_conversation_keeps_its_system_turn_and_is_instructed_once(tokenizer):
    turns = [("system", "own"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    task = Task(id=0, kind="stdio", messages=[{"role": role, "content": text} for role, text in turns])
    text = prompt_text(
        tokenizer, task, format="raw", system="ours", instructions=Instructions(stdio="{question}!")
    )
    assert text == "own\n\na\n\nb\n\nc!"
    assert task.messages[-1]["content"] == "c"


def test_thinking(tokenizer, monkeypatch):
    assert prompt_text(tokenizer, ask("q"), format="chatml", start_with_think=True).endswith(
        "assistant<think>\n"
    )
    monkeypatch.setattr(tokenizer, "chat_template", "{{ enable_thinking }}")
    assert [prompt_text(tokenizer, ask("q"), enable_thinking=flag) for flag in (True, False)] == [
        "True",
        "False",
    ]


def test_solutions_and_graded_text(tokenizer):
    ids = encode_solution(tokenizer, ask("q", solution="é ."), stop_id=7)
    assert len(ids) == 5
    assert decode(tokenizer, Completion(tokens=[258, *ids], stop_reason="stop")) == "é ."
    # A model's vocabulary can be larger than its tokenizer's.
    assert decode(tokenizer, Completion(tokens=[9999, *ids[:-1]], stop_reason="length")) == "é ."
    with pytest.raises(RlxError, match="no solution"):
        encode_solution(tokenizer, ask("q"), stop_id=7)


def test_lladas_format(tmp_path):
    tokenizer = load_tokenizer(lively_model(tmp_path, "llada"))
    ids = encode_prompt(tokenizer, PromptConfig(format="llada"), ask("q", prefix="A"))
    assert tokenizer.decode(ids) == (
        "<|startoftext|><|start_header_id|>user<|end_header_id|>q<|eot_id|>"
        "<|startoftext|><|start_header_id|>assistant<|end_header_id|>\nA"
    )
    assert sum(token >= 256 for token in ids) == 7


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "DreamTokenizer"])
def test_a_qwen_vocabulary_without_tokenizer_json(tmp_path, kind):
    own_code = {"AutoConfig": "own.Config", "AutoTokenizer": [f"own.{kind}", None]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "Dream", "auto_map": own_code}))
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"]
    (tmp_path / "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nh i\n")
    added = {"257": {"content": "<|endoftext|>", "special": True}}
    settings = {"tokenizer_class": kind, "auto_map": own_code, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).encode("hi<|endoftext|>") == [256, 257]


def test_auto_takes_the_chat_template_if_there_is_one(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ enable_thinking }}")
    assert prompt_text(tokenizer, ask("q"), format="auto", enable_thinking=True) == "True"
    monkeypatch.setattr(tokenizer, "chat_template", None)
    assert prompt_text(tokenizer, ask("q"), format="auto") == prompt_text(tokenizer, ask("q"), format="raw")
