"""A language model as a function from one row of tokens to the logits at each."""

from torch import Tensor, nn


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits[0]
