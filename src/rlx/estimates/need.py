"""An estimate, as a range."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    """A launch is refused only if `least` does not fit. `most` has every sequence at its longest."""

    least: float = 0
    most: float = 0

    @classmethod
    def exactly(cls, amount: float) -> "Need":
        return cls(amount, amount)

    @classmethod
    def up_to(cls, amount: float) -> "Need":
        return cls(0, amount)

    def __add__(self, other: "Need") -> "Need":
        return Need(self.least + other.least, self.most + other.most)

    def __mul__(self, times: float) -> "Need":
        return Need(self.least * times, self.most * times)


def in_turn(*needs: Need) -> Need:
    """Of things that take turns with the same memory."""
    return Need(max((need.least for need in needs), default=0), max((need.most for need in needs), default=0))
