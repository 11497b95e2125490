"""What `--steps` found. Steps count from 0, as samples do, and a decoder's step 0 takes the prompt."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepPoint:
    """The worst of one step over all samples. An SQNR is Inf if there is no error, and None if unmeasured."""

    step: int
    status: str  # exact, pass or fail, of every compared tensor
    max_abs_error: float | None = None  # of the outputs that are not state
    sqnr_db: float | None = None
    own_sqnr_db: float | None = None  # the least of any tensor, when its part runs on the source's values
    state_max_abs_error: float | None = None
    state_sqnr_db: float | None = None
    tokens: int = 0  # that a decoder picked: one for each sample and row of its batch
    matching_tokens: int = 0


@dataclass(frozen=True, order=True)
class TokenMiss:
    """A step at which the parts' most likely token is not the source's."""

    step: int
    sample: int
    source_token: int
    parts_token: int


@dataclass(frozen=True)
class Steps:
    count: int  # that was asked for; `points` ends sooner if the chain broke
    carried: dict[str, str]  # the input that each state output was fed to
    points: list[StepPoint]
    first_failure: int | None
    token_agreement: float | None  # the share of tokens that match; None unless the model is a decoder
    first_miss: TokenMiss | None

    @property
    def tokens(self) -> int:
        return sum(point.tokens for point in self.points)

    @property
    def matching_tokens(self) -> int:
        return sum(point.matching_tokens for point in self.points)
