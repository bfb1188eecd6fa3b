"""A judge behind an OpenAI-compatible endpoint."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TYPE_CHECKING

from rlx.errors import RlxError, require
from rlx.serving.config import JudgeConfig

if TYPE_CHECKING:
    from requests import PreparedRequest, Response

log = logging.getLogger(__name__)

FIRST_WAIT_S, LONGEST_WAIT_S = 2.0, 120.0
# A server that asks for more patience than this is tried anyway.
LONGEST_RETRY_AFTER_S = 900.0
# How OpenAI, vLLM, SGLang, llama.cpp and TGI turn down one question, while others may still be answered.
_UNANSWERABLE = re.compile(
    r"context[ _](length|window|size)|maximum model length|too long|`inputs` (tokens|must have less)"
    r"|content[ _](filter|policy)|invalid_prompt",
    re.IGNORECASE,
)
# OpenAI's reasoning models want another name for `max_tokens`, which older servers would ignore.
_RENAMED_LIMIT = re.compile(r"use \W*max_completion_tokens", re.IGNORECASE)


class _Passing(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class _Busy(_Passing):
    """The server is there, but slow or rate-limited."""


class _TurnedDown(Exception):
    """The server will not answer this question, though it may answer others."""


def read_key(cfg: JudgeConfig) -> str | None:
    if cfg.key_variable is None:
        return None
    key = os.environ.get(cfg.key_variable, "").strip()
    # An HTTP library would refuse any other character, in an error that quotes the key.
    if not re.fullmatch(r"[!-~]+", key):
        problem = "has a space or a character outside ASCII" if key else "is not set"
        raise RlxError(f"{cfg.key_variable} {problem}. Export the judge's key in it before launching.")
    return key


class EndpointJudge:
    def __init__(self, cfg: JudgeConfig) -> None:
        assert cfg.url is not None
        self._cfg = cfg
        self._url = cfg.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = read_key(cfg)
        self._limit_name = "max_tokens"

    def ask(self, questions: Sequence[str], seeds: Sequence[int]) -> list[str | None]:
        require(len(seeds) == len(questions), "len(seeds)", len(seeds), "the number of questions")
        given_up = threading.Event()
        pool = ThreadPoolExecutor(self._cfg.concurrency)
        try:
            futures = [
                pool.submit(self._persist, *pair, given_up) for pair in zip(questions, seeds, strict=True)
            ]
            for future in as_completed(futures):
                future.result()
        finally:
            # After one failure the rest are of no use, and need not be waited for.
            given_up.set()
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def try_once(self) -> None:
        """A server that is only busy gets a warning, since the run's own questions are tried again."""
        try:
            self._request("Reply with the word OK.", seed=0)
        except _Busy as failure:
            log.warning("The judge at %s did not answer a trial question: %s", self._url, failure)
        except _Passing as failure:
            raise RlxError(
                f"The judge at {self._url} failed a trial question with: {failure}\n"
                "Check judge.url, and that the server is up. If only compute nodes reach it, or it starts "
                "later, set judge.try_first=false."
            ) from None
        except _TurnedDown as failure:
            raise RlxError(
                f"The judge at {self._url} turned down a trial question of five words, with {failure}\n"
                "It would turn down every question. Lower judge.max_new_tokens to fit its context."
            ) from None

    def rest(self) -> None:
        """It holds no GPU."""

    def close(self) -> None:
        """It holds no connection."""

    def _persist(self, question: str, seed: int, given_up: threading.Event) -> str | None:
        tries = 0
        while not given_up.is_set():
            tries += 1
            try:
                return self._request(question, seed)
            except _TurnedDown as failure:
                log.warning("The judge turned a question down, with %s", failure)
                return None
            except _Passing as failure:
                if tries > self._cfg.retries:
                    raise RlxError(
                        f"The judge at {self._url} failed {tries} times in a row, last with: {failure}\n"
                        "Check that it is up and reachable from here, or raise judge.retries or "
                        "judge.timeout_s."
                    ) from None
                # Spread out, so that requests that failed together do not return together.
                spread = random.Random(f"{seed} {tries}").uniform(0.5, 1)
                wait = max(failure.retry_after, spread * min(LONGEST_WAIT_S, FIRST_WAIT_S * 2 ** (tries - 1)))
                log.warning("Asking the judge again in %.0f s, after: %s", wait, failure)
                given_up.wait(wait)
        return None

    def _request(self, question: str, seed: int) -> str | None:
        import requests

        cfg = self._cfg
        turns = [] if cfg.model.prompt.system is None else [("system", cfg.model.prompt.system)]
        body = {
            "model": cfg.served_model,
            "messages": [{"role": role, "content": text} for role, text in [*turns, ("user", question)]],
            "temperature": cfg.temperature,
            "top_p": cfg.top_p,
            self._limit_name: cfg.max_new_tokens,
            # Some servers read a seed as 32 bits.
            "seed": seed % 2**31,
        }
        # A redirect could lead the key and the data somewhere that the user did not name.
        post = partial(requests.post, self._url, json=body, auth=self._sign, allow_redirects=False)
        try:
            # Connecting gives up first, so that a host out of reach is not taken for a slow one.
            response = _within(cfg.timeout_s, partial(post, timeout=(cfg.timeout_s / 2, cfg.timeout_s)))
        except (requests.ReadTimeout, TimeoutError):
            raise _Busy(f"no whole reply within {cfg.timeout_s:g} s") from None
        except requests.RequestException as error:
            raise _Passing(self._quote(str(error))) from None
        if response.status_code == 400 and "max_tokens" in body and _RENAMED_LIMIT.search(response.text):
            self._limit_name = "max_completion_tokens"
            return self._request(question, seed)
        return self._read(response)

    def _sign(self, request: "PreparedRequest") -> "PreparedRequest":
        """As a hook and not a header, which an entry in ~/.netrc would replace."""
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _read(self, response: "Response") -> str | None:
        status = response.status_code
        if status == 200:
            try:
                content = response.json()["choices"][0]["message"].get("content")
                if content is None or isinstance(content, str):
                    return content and self._hide(content)
            except (ValueError, LookupError, TypeError, AttributeError):
                pass
            raise _Passing(f"a reply that is no chat completion: {self._quote(response.text)}")
        if status in (401, 403):
            # Without the server's words, which often hold a part of the key.
            source = f"the key in {self._cfg.key_variable}" if self._key else "a request without a key"
            raise RlxError(f"The judge at {self._url} refused {source} ({status}). Check judge.key_variable.")
        cause = f"status {status}: {self._quote(response.text)}"
        if status in (408, 409, 429) or status >= 500:
            raise (_Busy if status == 429 else _Passing)(
                cause, _retry_after(response.headers.get("Retry-After", ""))
            )
        if status == 413 or (status in (400, 422) and _UNANSWERABLE.search(response.text)):
            raise _TurnedDown(cause)
        remedy = "Check judge.url and judge.served_model."
        if status in (400, 422) and re.search(r"temperature|top_p", response.text):
            remedy = "Reasoning models take only judge.temperature=1 and judge.top_p=1."
        raise RlxError(f"The judge at {self._url} answered {cause}\n{remedy}")

    def _hide(self, text: str) -> str:
        # Servers without keys are given stand-ins such as "1" or "EMPTY", which a verdict may well contain.
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        return " ".join(self._hide(text.replace("\\/", "/")).split())[:400]


def _within(seconds: float, post: Callable[[], "Response"]) -> "Response":
    """A total deadline. That of requests starts again with every byte, so a trickle would never meet it."""
    future: Future[Response] = Future()

    def run() -> None:
        try:
            future.set_result(post())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    try:
        is_number = re.fullmatch(r"[0-9.]+", header.strip())
        seconds = float(header) if is_number else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0.0
    return min(seconds, LONGEST_RETRY_AFTER_S)
