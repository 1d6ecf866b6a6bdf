"""How a router turns its logits into experts and weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routing:
    """Softmax routing: a token goes to the experts with its `topk` best logits.

    With `renormalise`, the weights are the softmax over those experts, and so sum to 1. Without,
    they are those experts' shares of the softmax over all of them.
    A layer whose engine routes the tokens itself has no Routing: it holds None instead.
    """

    renormalise: bool = True
