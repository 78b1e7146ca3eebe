"""What a search leaves behind, for `explain`."""

from typing import NamedTuple

from planner.auto.options import Option

# Predictions that are this close count as equal.
TIE = 1.01


class Alternative(NamedTuple):
    """seconds, sent: forward and backward, over all layers of the sequence. memory: the peak of any one layer.

    simulated: the figures come from simulating its steps, and not from a quick estimate.
    rejected_because: why it comes after those that have none, however fast it is.
    """

    option: Option
    seconds: float
    sent: float
    memory: float
    work: float
    tokens: float
    simulated: bool
    rejected_because: str | None = None


class Choice(NamedTuple):
    """alternatives: the winner first. Empty where a rule chose, or there was nothing to choose.
    stand_in: the tokens of the made-up batch that was searched, if it was not the real one.
    """

    option: Option
    alternatives: tuple[Alternative, ...] = ()
    stand_in: int | None = None
