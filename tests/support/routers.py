"""Each kind of router that models have, with seeded tensors for it."""

from typing import NamedTuple

import torch

from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.ops.router.variants import RouterVariant
from moetune.kernels.reference import RouterTerms, routing_reference
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import BF16, GATE
from moetune.kernels.specs import Routing
from moetune.kernels.table import ROUTER_HEADER

VOCABULARY, IMAGE_IDS = 12, (4, 8)


class Router(NamedTuple):
    experts: int
    topk: int
    routing: Routing

    def scores(self, tokens, device="cpu", dtype=torch.float32):
        chance, routing = torch.Generator().manual_seed(tokens), self.routing

        def normal(*size):
            return torch.randn(size, generator=chance).to(device)

        table = normal(VOCABULARY, self.experts).topk(self.topk).indices.int()
        terms = RouterTerms(
            bias=normal(self.experts) / 8 if routing.biased else None,
            expert_scales=normal(self.experts).exp().bfloat16() if routing.expert_scales else None,
            expert_table=table if routing.hashed else None,
            image_bias=normal(self.experts) if routing.has_images else None,
        )
        token_ids = (3 + torch.arange(tokens, device=device)) % VOCABULARY
        return Scores(
            logits=(2 * normal(tokens, self.experts)).to(dtype),
            routing=routing,
            terms=terms if any(each is not None for each in terms) else None,
            token_ids=token_ids if routing.reads_token_ids else None,
        )

    def expected(self, scores):
        logits, _, routing, terms, token_ids, _ = scores
        return routing_reference(logits, self.topk, routing, terms, token_ids)


def _sqrtsoftplus(**settings):
    return Router(384, 6, Routing(scoring="sqrtsoftplus", scale=1.5, **settings))


ROUTERS = {
    "groups": Router(256, 8, Routing(True, "sigmoid", 8, 4, biased=True, scale=2.5)),
    "six groups": Router(24, 3, Routing(False, "sigmoid", 6, 2, biased=True)),
    "groups with no bias": Router(32, 3, Routing(False, "softmax", 4, 2, scale=16.0)),
    "biased sigmoid": Router(160, 8, Routing(scoring="sigmoid", biased=True)),
    "biased softmax": Router(20, 6, Routing(biased=True)),
    "sqrtsoftplus": _sqrtsoftplus(biased=True),
    "hash": _sqrtsoftplus(hashed=True),
    "images": _sqrtsoftplus(biased=True, image_ids=IMAGE_IDS),
    "hash and images": _sqrtsoftplus(hashed=True, image_ids=IMAGE_IDS),
    "sigmoid of the best": Router(16, 1, Routing(False, "sigmoid")),
    "expert scales": Router(128, 8, Routing(expert_scales=True)),
}


def write_gate_rows(path, device, sizes, families):
    """A router table for a gate's width, experts and top-k, with a family for each token count."""
    chip, lines = chip_of(torch.device(device)), [ROUTER_HEADER]
    for token, family in families.items():
        tile = RouterVariant(family, 16, 16, 64)
        key = chip.arch, chip.cu_num, token, *sizes, BF16, GATE
        lines.append((*key, tile.block_m, 2 * tile.multiplies, tile.name, 0, 1.0))
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
