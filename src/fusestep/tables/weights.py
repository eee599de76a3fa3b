"""The list of an `EmbeddingBags`' weights, which tells DDP that their gradients are sparse."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from fusestep.host import torch_private


class Weights(nn.ParameterList):
    def __init__(self, weights: Iterable[Tensor] = (), are_sparse: Iterable[bool] = ()) -> None:
        super().__init__(weights)
        self._are_sparse = list(are_sparse)

    @property
    def __class__(self) -> type:
        """What `isinstance` falls back on. DDP asks only PyTorch's own tables for `sparse`."""
        return nn.EmbeddingBag if torch_private.is_ddp_asking_for_sparsity() else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    @property
    def sparse(self) -> bool:
        kinds = {
            x for x, weight in zip(self._are_sparse, self, strict=True) if weight.requires_grad
        }
        if len(kinds) > 1:
            raise ValueError("under DDP, the tables of an EmbeddingBags must be all sparse or none")
        return kinds == {True}
