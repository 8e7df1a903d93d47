"""torch's recurrent layers, step by step, as the linear maps that the rules can follow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

# h, and for an LSTM also c.
State = tuple[Tensor, ...]


def _advance(mode: str, from_input: Tensor, from_state: Tensor, state: State) -> State:
    if mode == "LSTM":
        enter, forget, new, leave = (from_input + from_state).chunk(4, 1)
        memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * memory.tanh(), memory
    if mode == "GRU":
        sizes = [2 * state[0].shape[1], state[0].shape[1]]
        (gates, new), (own_gates, own_new) = from_input.split(sizes, 1), from_state.split(sizes, 1)
        reset, keep = (gates + own_gates).sigmoid().chunk(2, 1)
        return (torch.lerp((new + reset * own_new).tanh(), state[0], keep),)
    total = from_input + from_state
    return (total.relu() if mode == "RNN_RELU" else total.tanh(),)


def _first_state(given: Any, like: Tensor, rows: tuple[int, ...], sizes: list[int]) -> State:
    if given is None:
        return tuple(like.new_zeros(*rows, size) for size in sizes)
    return (given,) if isinstance(given, Tensor) else tuple(given)


def cell(module: nn.RNNCellBase, input: Tensor, hx: Any = None) -> Any:
    if input.ndim != 2:
        return NotImplemented
    if isinstance(module, nn.RNNCell):
        mode = f"RNN_{module.nonlinearity.upper()}"
    else:
        mode = "LSTM" if isinstance(module, nn.LSTMCell) else "GRU"
    state = _first_state(hx, input, (len(input),), [module.hidden_size] * (1 + (mode == "LSTM")))
    from_input = F.linear(input, module.weight_ih, module.bias_ih)
    state = _advance(mode, from_input, F.linear(state[0], module.weight_hh, module.bias_hh), state)
    return state if mode == "LSTM" else state[0]


def recurrent(module: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    present = None
    if isinstance(input, PackedSequence):
        x, lengths = pad_packed_sequence(input, batch_first=True)
        present = (torch.arange(x.shape[1]) < lengths[:, None]).to(x.device)
    elif input.ndim == 3:
        x = input if module.batch_first else input.transpose(0, 1)
    else:
        return NotImplemented
    directions = ["", "_reverse"][: 1 + module.bidirectional]
    sizes = [module.proj_size or module.hidden_size] + [module.hidden_size] * (
        module.mode == "LSTM"
    )
    first = _first_state(hx, x, (module.num_layers * len(directions), len(x)), sizes)
    starts, ends = zip(*first, strict=True), list[State]()
    for layer in range(module.num_layers):
        if layer:
            x = F.dropout(x, module.dropout, module.training)
        runs = [_run(module, f"l{layer}{way}", x, next(starts), present) for way in directions]
        x = torch.cat([outputs for outputs, _ in runs], 2)
        ends += [state for _, state in runs]
    last = tuple(torch.stack(part) for part in zip(*ends, strict=True))
    state = last if module.mode == "LSTM" else last[0]
    if present is None:
        return x if module.batch_first else x.transpose(0, 1).contiguous(), state
    if (order := input.sorted_indices) is not None:
        x, present = x[order], present[order]
    return input._replace(data=x.transpose(0, 1)[present.T]), state


def _run(
    module: nn.RNNBase, name: str, x: Tensor, state: State, present: Tensor | None
) -> tuple[Tensor, State]:
    """One layer in one direction. A row's state stands still where the row is not `present`."""
    w_ih, b_ih, w_hh, b_hh, w_hr = (
        getattr(module, f"{kind}_{name}", None)
        for kind in ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
    )
    assert w_ih is not None and w_hh is not None
    steps = list(enumerate(F.linear(x, w_ih, b_ih).unbind(1)))
    outputs = [x] * len(steps)
    for time, from_input in reversed(steps) if name.endswith("reverse") else steps:
        new = _advance(module.mode, from_input, F.linear(state[0], w_hh, b_hh), state)
        if w_hr is not None:
            new = (F.linear(new[0], w_hr), new[1])
        if present is not None:
            new = tuple(a.where(present[:, time, None], b) for a, b in zip(new, state, strict=True))
        state, outputs[time] = new, new[0]
    return torch.stack(outputs, 1), state
