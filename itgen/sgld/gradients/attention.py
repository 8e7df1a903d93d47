"""`nn.MultiheadAttention` as two ordinary linear layers, which the one-pass path can follow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itgen.sgld.gradients.layers import UnsupportedError


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(1, 1, device="meta")
    layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
    return layer


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return like.new_zeros(mask.shape).masked_fill_(mask, -math.inf)


class SelfAttention:
    """A stand-in for the module's `forward`, on the module's own parameters."""

    def __init__(self, module: nn.MultiheadAttention) -> None:
        plain = module.in_proj_weight is not None and module.bias_k is None
        if not (plain and module.batch_first) or module.add_zero_attn:
            raise UnsupportedError("MultiheadAttention needs batch_first=True and no extra keys")
        self._module = module
        self.into = _linear(module.in_proj_weight, module.in_proj_bias)
        self.out = _linear(module.out_proj.weight, module.out_proj.bias)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # torch takes it as a hint about `attn_mask`
    ) -> tuple[Tensor, Tensor | None]:
        if query is not key or key is not value or query.ndim != 3:
            raise UnsupportedError("MultiheadAttention is used for more than self-attention")
        module = self._module
        q, k, v = self.into(query).unflatten(2, (3, module.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mask = q.new_zeros(1, 1)
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            mask = mask.unflatten(0, (-1, module.num_heads)) if mask.ndim == 3 else mask
        if key_padding_mask is not None:
            mask = mask + _additive(key_padding_mask, q)[:, None, None]
        dropout, weights = module.dropout * module.training, None
        if need_weights:
            weights = F.dropout(torch.softmax(q @ k.mT / math.sqrt(q.shape[3]) + mask, 3), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return self.out(mixed.transpose(1, 2).flatten(2)), weights
