"""`nn.MultiheadAttention` as the linear maps that it is made of, which the rules can follow."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return like.new_zeros(mask.shape).masked_fill_(mask, -math.inf)


def _projected(module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> Any:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if weight is not None and query is key is value:
        return F.linear(query, weight, bias).chunk(3, 2)
    separate = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    weights = separate if weight is None else weight.chunk(3)
    biases: Any = [None] * 3 if bias is None else bias.chunk(3)
    return map(F.linear, (query, key, value), weights, biases)


def attention(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,  # torch takes it as a hint about `attn_mask`
) -> Any:
    if query.ndim != 3 or module.bias_k is not None or module.add_zero_attn:
        return NotImplemented
    heads_second = (0, 2, 1, 3) if module.batch_first else (1, 2, 0, 3)
    q, k, v = (
        x.unflatten(2, (module.num_heads, -1)).permute(heads_second)
        for x in _projected(module, query, key, value)
    )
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
    mixed = mixed.transpose(1, 2) if module.batch_first else mixed.permute(2, 0, 1, 3)
    return F.linear(mixed.flatten(2), module.out_proj.weight, module.out_proj.bias), weights
