"""RMSNorm as one GPU kernel. The stock form is eight, most of them in float32."""

from torch import nn

_PLAIN_NORMS = ("LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm", "Glm4MoeRMSNorm")


def fuse_norms(network: nn.Module) -> None:
    for name, stock in list(network.named_modules()):
        if type(stock).__name__ in _PLAIN_NORMS:
            weight = stock.get_parameter("weight")
            fused = nn.RMSNorm(len(weight), vars(stock)["variance_epsilon"], device="meta")
            fused.weight = weight
            network.set_submodule(name, fused)
