"""A judge behind an OpenAI-compatible endpoint."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from email.utils import parsedate_to_datetime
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
    r"|content[ _](filter|policy)",
    re.IGNORECASE,
)


class _Passing(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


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
            "max_tokens": cfg.max_new_tokens,
            # Some servers read a seed as 32 bits.
            "seed": seed % 2**31,
        }
        try:
            # A redirect could lead the key and the data somewhere that the user did not name.
            response = requests.post(
                self._url, json=body, auth=self._sign, timeout=cfg.timeout_s, allow_redirects=False
            )
        except requests.Timeout:
            raise _Passing(f"no reply within {cfg.timeout_s:g} s") from None
        except requests.RequestException as error:
            raise _Passing(self._quote(str(error))) from None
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
            raise _Passing(cause, _retry_after(response.headers.get("Retry-After", "")))
        if status == 413 or (status in (400, 422) and _UNANSWERABLE.search(response.text)):
            log.warning("The judge turned a question down, with %s", cause)
            return None
        raise RlxError(f"The judge at {self._url} answered {cause}\nCheck judge.url and judge.served_model.")

    def _hide(self, text: str) -> str:
        # Servers without keys are given stand-ins such as "1" or "EMPTY", which a verdict may well contain.
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        return " ".join(self._hide(text.replace("\\/", "/")).split())[:400]


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    try:
        is_number = re.fullmatch(r"[0-9.]+", header.strip())
        seconds = float(header) if is_number else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0.0
    return min(seconds, LONGEST_RETRY_AFTER_S)
