"""Dream: Qwen2 under full attention, which still reads token i from output i - 1."""

from collections.abc import Sequence

from rlx.models.architecture import Architecture
from rlx.models.families.full_attention import CanvasSequence, FullAttention
from rlx.sampling.sequence import Candidate

# Dream's schedule runs from time 1 down to this.
_LAST_TIME = 0.001


class DreamSequence(CanvasSequence):
    shift = 1
    top_p_first = True
    untempered_confidence = False

    def advance(self, candidates: Sequence[Candidate]) -> None:
        super().advance(candidates)
        if self.cached in self.wanted:
            # The output that predicts a block's first token lies before the block.
            self.cached -= 1
        while self.wanted and self._decoding.strategy == "low_confidence_static" and not self._quota():
            # A step that commits nothing changes nothing, so it needs no pass.
            self._step += 1

    def _open_block(self) -> None:
        super()._open_block()
        if not self._decoding.has_own_strategy:
            # Dream's own rules begin a block with its first token alone.
            del self.wanted[1:]

    def _quota(self) -> int:
        step, steps = self._step - self._steps_before_block, self._decoding.steps_per_block
        if step == 0:
            return 1
        if step >= steps - 1:
            return len(self.wanted)
        now, then = (1 - (1 - _LAST_TIME) * index / steps for index in (step, step + 1))
        return int(len(self.wanted) * (1 - then / now))


class Dream(FullAttention):
    sequence_type = DreamSequence


ARCHITECTURES = [Architecture("Dream", "DreamModel", Dream(), backbone="qwen2")]
