"""Mixtures of experts: files hold three matrices for each expert, and a stock backbone two stacks a layer."""

import re
from collections.abc import Mapping
from typing import Any

from rlx.models.architecture import Architecture, Part

_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d*)\.(gate|up|down)_proj\.weight")


class MixtureOfExperts(Architecture):
    generated_experts = 8

    def parts(self, tensor: str, config: Mapping[str, Any]) -> list[Part]:
        if not (match := _EXPERT.fullmatch(tensor)):
            return super().parts(tensor, config)
        stacks, expert, width = match[1], int(match[2]), config["moe_intermediate_size"]
        if match[3] == "down":
            return [Part(f"{stacks}.down_proj", place=(expert,))]
        rows = slice(width) if match[3] == "gate" else slice(width, None)
        return [Part(f"{stacks}.gate_up_proj", place=(expert, rows))]

    def generated_config(self, config: dict[str, Any]) -> dict[str, Any]:
        # The grouped matrix product needs rows that are a multiple of 16 bytes long.
        width = config["intermediate_size"] + -config["intermediate_size"] % 8
        return config | {"moe_intermediate_size": width, "num_experts_per_tok": 2, "norm_topk_prob": True}

    def as_published(
        self, config: dict[str, Any], weights: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        published = {name: weight for name, weight in weights.items() if ".experts." not in name}
        for stacks in {name.rpartition(".")[0] for name in weights.keys() - published.keys()}:
            for expert in range(self.generated_experts):
                for name in (f"{stacks}.{expert}.{kind}_proj.weight" for kind in ("gate", "up", "down")):
                    (part,) = self.parts(name, config)
                    published[name] = weights[part.parameter][part.place].clone()
        return config, published
