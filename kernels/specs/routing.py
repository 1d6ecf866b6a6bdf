"""How a router turns its logits into experts and weights."""

from dataclasses import dataclass
from typing import Literal, get_args

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
SCORINGS = get_args(Scoring)
MOST_EXPERTS = 1024
# A warp routes a token. Up to here each has a scheduler to itself on an H100, so the launch takes
# as long as one token does. Only plain softmax has been timed against an engine's kernel.
MOST_SCORED_TOKENS = 512


@dataclass(frozen=True)
class Routing:
    """A token goes to the `topk` experts with the best scores, which are also its weights.

    A layer whose engine routes the tokens itself has no Routing: it holds None instead.
    The tensors that the flags call for are in `reference.RouterTerms`.
    """

    # Whether a token's weights are divided by their sum.
    renormalise: bool = True
    # The function from logits to scores. `sqrtsoftplus` is `sqrt(log(1 + exp(z)))`.
    scoring: Scoring = "softmax"
    # The experts form equal `groups`, and a token chooses within its best `topk_groups`. A group
    # counts as its best score, or with a bias as the sum of its best two.
    groups: int = 1
    topk_groups: int = 1
    # Whether each expert has a bias, which is added to its score for the choice alone.
    biased: bool = False
    # What the weights are multiplied by last: a constant, and a learnt scale for each expert.
    scale: float = 1.0
    expert_scales: bool = False
    # Whether a table gives the experts by token id, so that the scores give only the weights.
    hashed: bool = False
    # The first and last ids of image tokens. They choose by a bias of their own, never by a table.
    image_ids: tuple[int, int] | None = None
    # Whether a weight multiplies its expert's input, and not its output.
    weighs_input: bool = False

    @property
    def is_grouped(self) -> bool:
        return self.topk_groups < self.groups

    @property
    def has_images(self) -> bool:
        return self.image_ids is not None

    @property
    def reads_token_ids(self) -> bool:
        return self.hashed or self.has_images

    @property
    def follows_logits(self) -> bool:
        """Whether a token simply goes to its best logits."""
        return not (self.biased or self.is_grouped or self.reads_token_ids)

    @property
    def is_plain_softmax(self) -> bool:
        return self.scoring == "softmax" and self.follows_logits

    def suits(self, tokens: int) -> bool:
        """Whether our kernels, and not the engine's, should route a batch of this size."""
        return tokens <= MOST_SCORED_TOKENS or (self.is_plain_softmax and not self.weighs_input)

    def refusal(self, experts: int) -> str | None:
        """Why our kernels cannot route among so many experts in this way, if they cannot."""
        if self.scoring not in SCORINGS:
            return f"the kernels lack the scoring function {self.scoring}"
        if experts > MOST_EXPERTS:
            return f"the kernels choose among at most {MOST_EXPERTS} experts"
        if self.is_grouped:
            size, rest = divmod(experts, self.groups)
            if rest or size < 2 or size.bit_count() != 1:
                return "the kernels need groups of 2, 4, 8 or another power of two experts"
            if self.reads_token_ids:
                return "the kernels lack groups in a router that reads token ids"
        return None
