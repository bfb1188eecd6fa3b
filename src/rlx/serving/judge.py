"""A model that answers questions in text, here or behind an endpoint. Importing this needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from rlx.data.task import Task
from rlx.errors import RlxError, require
from rlx.models.checkpoint import read_config
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import decode, load_tokenizer
from rlx.serving.config import EngineConfig, JudgeConfig, stated_context
from rlx.serving.endpoint import EndpointJudge, read_key
from rlx.serving.sampler import open_sampler

# How long a launch waits for the answer to its trial question.
_TRIAL_S = 30.0


class Judge(Protocol):
    def ask(self, questions: Sequence[str], seeds: Sequence[int]) -> list[str | None]:
        """One reply for each question, or None if it is too long for the judge or the reply is withheld."""

    def rest(self) -> None:
        """Give up the GPU's memory until the next question."""

    def close(self) -> None: ...


def open_judge(
    cfg: JudgeConfig, weights: Path | None, engine: EngineConfig, gpus: Sequence[int] | None = None
) -> Judge:
    """`weights` is the folder of `cfg.model`. An endpoint has none."""
    check_judge(cfg, weights)
    if cfg.url is not None:
        return EndpointJudge(cfg)
    if weights is None:
        raise RlxError("The judge has no model. Set judge.model.path or judge.url.")
    return LocalJudge(cfg, weights, engine, gpus)


def check_judge(cfg: JudgeConfig, weights: Path | None) -> None:
    """Refuse a judge whose key is missing or whose context is too short. Uses no network."""
    cfg.check()
    if cfg.url is not None:
        read_key(cfg)
    elif weights is not None:
        context = stated_context(read_config(weights))
        if context and cfg.model.max_prompt_tokens + cfg.max_new_tokens > context:
            raise RlxError(
                f"The judge's context has {context} tokens, fewer than judge.model.max_prompt_tokens="
                f"{cfg.model.max_prompt_tokens} and judge.max_new_tokens={cfg.max_new_tokens}. Lower them."
            )


def try_judge(cfg: JudgeConfig) -> None:
    """Ask an endpoint one short question with the run's settings, to find mistakes before the queue."""
    if cfg.url is not None and cfg.try_first:
        EndpointJudge(replace(cfg, timeout_s=min(cfg.timeout_s, _TRIAL_S))).try_once()


class LocalJudge:
    def __init__(
        self, cfg: JudgeConfig, weights: Path, engine: EngineConfig, gpus: Sequence[int] | None
    ) -> None:
        self._cfg = cfg
        self._tokenizer = load_tokenizer(weights)
        context = cfg.model.max_prompt_tokens + cfg.max_new_tokens
        self._sampler = open_sampler(weights, engine, cfg.model.dtype, max_tokens=context, gpus=gpus)

    def ask(self, questions: Sequence[str], seeds: Sequence[int]) -> list[str | None]:
        require(len(seeds) == len(questions), "len(seeds)", len(seeds), "the number of questions")
        prompts = [self._encode(question) for question in questions]
        longest = self._cfg.model.max_prompt_tokens
        fitting = [index for index, prompt in enumerate(prompts) if 0 < len(prompt) <= longest]
        completions = self._sampler.generate(
            [prompts[index] for index in fitting],
            self._cfg.decoding,
            seeds=[seeds[index] for index in fitting],
            concurrency=self._cfg.concurrency,
        )
        replies: list[str | None] = [None] * len(questions)
        for index, completion in zip(fitting, completions, strict=True):
            replies[index] = decode(self._tokenizer, completion)
        return replies

    def rest(self) -> None:
        self._sampler.rest()

    def close(self) -> None:
        self._sampler.close()

    def _encode(self, question: str) -> list[int]:
        task = Task(id=0, kind="text", messages=[{"role": "user", "content": question}])
        return encode_prompt(self._tokenizer, self._cfg.model.prompt, task)
