"""Parameters that have their shape, dtype and device, but are not read until they are needed.

So a ZeRO-3 rank can keep its share of each in turn, and a merge can write each in turn.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Read = Callable[[], Tensor]
_READ = "rlx_read"


def defer(shape: torch.Size, dtype: torch.dtype, device: torch.device, read: Read) -> nn.Parameter:
    # One number stands for all. It is NaN, so that using it by mistake cannot pass unseen.
    parameter = nn.Parameter(torch.full((), torch.nan, dtype=dtype, device=device).expand(shape))
    vars(parameter)[_READ] = read
    return parameter


def value_of(parameter: nn.Parameter) -> Tensor:
    """A deferred parameter stays so."""
    return vars(parameter).get(_READ, parameter.detach)()


def fill(parameter: nn.Parameter) -> None:
    if read := vars(parameter).pop(_READ, None):
        parameter.data = read()


def fill_all(network: nn.Module) -> None:
    for parameter in network.parameters():
        fill(parameter)


def transform(parameter: nn.Parameter, change: Callable[[Tensor], Tensor]) -> None:
    """Change it now or, if it is deferred, when it is read."""
    if read := vars(parameter).get(_READ):
        vars(parameter)[_READ] = lambda: change(read())
    else:
        parameter.detach().copy_(change(parameter.detach()))
