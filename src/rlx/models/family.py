"""What a family of models can do. Code outside `models/` asks this, and never which family it has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import SequenceState, SpecialIds

if TYPE_CHECKING:
    import numpy as np

    from rlx.models.layout import Layout
    from rlx.models.views import View


class Family(ABC):
    """Variants of a family, such as Dream beside LLaDA, share its name and compare equal."""

    # For messages: the family's name, and a `model=` that belongs to it.
    name: str
    example: str
    # How one sequence is decoded.
    sequence_type: type[SequenceState]
    # Whether tokens are unmasked in steps of the sampler's choosing, so that a response has a step map.
    is_diffusion = False
    # Whether every token sees a canvas of `max_new_tokens` positions. Each view then costs a whole pass,
    # and the pads after the stop token can be scored.
    has_canvas = False
    runs_on_vllm = False

    @abstractmethod
    def layouts(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        views: Sequence["View"],
        decoding: Decoding,
        special: SpecialIds,
    ) -> list["Layout"]:
        """The training pass's inputs for views of the response `tokens`, after which all is masked.

        The scored tokens come out view after view.
        """

    def rounds(self, steps: "np.ndarray", prompt_length: int, decoding: Decoding) -> "np.ndarray":
        """A step map, renumbered from 0 so that the steps that one view can replay have one number."""
        import numpy as np

        return np.unique(steps, return_inverse=True)[1]

    def prompt_in_first_block(self, prompt_length: int, block_size: int) -> int:
        """How many of the prompt's tokens share a block with the start of the response."""
        return 0

    def samples_exactly(self, decoding: Decoding) -> bool:
        """Whether the sampler's log-probabilities are those of the training pass, up to rounding."""
        return True

    def check_decoding(self, decoding: Decoding, key: str = "decoding") -> None:
        """Refuse settings that the family cannot follow."""
        decoding.check_canvas(self.has_canvas, key)

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)
