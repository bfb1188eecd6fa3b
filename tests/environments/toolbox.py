"""Tools, a class written for TRL, and a transition written for CoMLRL, loaded as a user's file is."""

import asyncio
from typing import Literal


def divide(a: int, b: int, form: Literal["number", "parts"] = "number") -> float | dict:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
        form: What to return.
    """
    return a / b if form == "number" else {"quotient": a // b, "rest": a % b}


async def search(query: str) -> str:
    """Searches.

    Args:
        query: What for.
    """
    await asyncio.sleep(0)
    if query == "outage":
        raise ConnectionError("the index is down")
    return f"Found {query}<|im_end|>"


def search_and_wait(query: str) -> str:
    """Searches, as plain code calls an async library.

    Args:
        query: What for.
    """
    return asyncio.run(search(query))


def undocumented(a):
    return a


class Counter:
    def reset(self, target, **row) -> str | None:
        self.count, self.target, self.lock = 0, int(target), asyncio.Lock()
        self.seen, self.api_key = {0: (1, 2)}, "hunter2"
        return f" Count to {target}.<|im_end|>"

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)


def targets(completions, environments, **columns):
    assert all(each.seen == {0: (1, 2)} and not hasattr(each, "api_key") for each in environments)
    return [each.target + each.count for each in environments]


def external_transition(prompt, agent_completions, num_agents, reward, **kwargs):
    replies, prompts = kwargs["response_history_per_agent"], kwargs["prompt_history_per_agent"]
    assert [each[-1] for each in replies] == agent_completions and prompts[0][0] == prompt
    return tuple(
        f"{agent}/{len(prompts[agent])}/{sum(''.join(replies[agent]).encode())}/{reward:.5f}"
        for agent in range(num_agents)
    )


def one_message(prompt, **kwargs):
    return prompt
