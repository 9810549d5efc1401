"""cuDNN's LSTM, in one direction and with biases.

All the weights' gradients are windows on one buffer. The reserve fits only the dtype of the forward pass that left it.
Dropout between layers has a state of its own, which each call moves on, and which is seeded anew, with one draw from
the device's generator, whenever that generator's state has been set.
"""

import torch

from . import state
from ._kernels import aten, imitates, reroutes

LSTM_MODE, WEIGHTS_PER_LAYER = 2, 4
_dropout_states = {}


def _dropout_state(device):
    if not state.rnn_dropout_is_seeded[device.index]:
        seed = torch.empty((), dtype=torch.int64, device=device).random_().item()
        _dropout_states[device] = aten._cudnn_init_dropout_state(0.0, True, seed, dtype=torch.uint8, device=device)
        state.rnn_dropout_is_seeded[device.index] = True
    return _dropout_states[device]


@imitates(aten._cudnn_init_dropout_state.default)
def init_dropout_state(dropout, train, seed, **options):
    return torch.tensor([seed % 2**31]).view(torch.uint8)


@reroutes(aten.lstm.input)
def choose_cudnn(x, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    if not torch.backends.cudnn.enabled or bidirectional or len(weights) != layers * WEIGHTS_PER_LAYER:
        return NotImplemented
    if not has_biases:
        return NotImplemented
    if torch.is_autocast_enabled("cuda"):
        x, hidden, weights = x.half(), [each.half() for each in hidden], [each.half() for each in weights]
    dropout_state = _dropout_state(x.device) if train and dropout else None
    options = (LSTM_MODE, hidden[0].size(2), 0, layers, batch_first, dropout, train, False, [], dropout_state)
    with torch._C._DisableAutocast():  # its wrapper for this op needs cuDNN itself
        return aten._cudnn_rnn(x, weights, WEIGHTS_PER_LAYER, None, *hidden, *options)[:3]


def _time_first(x, batch_first):
    return x.transpose(0, 1) if batch_first else x


def _unroll(x, weights, first_hidden, first_cell, dropout, seed):
    """In fp32. Returns, for each layer, its input, that input's mask, and its gates and states at each time."""
    generator, layers = torch.Generator().manual_seed(seed), []
    for layer in range(len(first_hidden)):
        from_input, from_hidden, *biases = _weights_of(layer, weights)
        mask = torch.ones(x.shape, device="cpu")
        if layer > 0 and dropout:
            mask = mask.bernoulli_(1 - dropout, generator=generator) / (1 - dropout)
        x, gates, hiddens, cells = x * mask, [], [first_hidden[layer].float()], [first_cell[layer].float()]
        for row in x:
            i, f, g, o = (row @ from_input.T + hiddens[-1] @ from_hidden.T + biases[0] + biases[1]).chunk(4, 1)
            i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
            gates.append((i, f, g, o))
            cells.append(f * cells[-1] + i * g)
            hiddens.append(o * cells[-1].tanh())
        layers.append((x, mask, gates, torch.stack(hiddens), cells))
        x = torch.stack(hiddens[1:])
    return layers


def _weights_of(layer, weights):
    return [weight.float() for weight in weights[layer * WEIGHTS_PER_LAYER : (layer + 1) * WEIGHTS_PER_LAYER]]


@imitates(aten._cudnn_rnn.default)
def forward(x, weights, stride, flat, hidden, cell, mode, size, projection, depth, batch_first, dropout, train, *rest):
    dropout, seed = dropout if train else 0.0, 0
    if dropout:
        counter = rest[-1].view(torch.int64)
        seed = counter.add_(1).item()
    layers = _unroll(_time_first(x, batch_first).float(), weights, hidden, cell, dropout, seed)
    out = _time_first(layers[-1][3][1:].to(x.dtype, copy=True), batch_first)
    last_hidden = torch.stack([hiddens[-1] for *_, hiddens, _ in layers]).to(x.dtype)
    last_cell = torch.stack([cells[-1] for *_, cells in layers]).to(x.dtype)
    reserve = torch.tensor([seed, x.element_size()], device="cpu").view(torch.uint8)
    return out, last_hidden, last_cell, reserve, torch.cat([weight.flatten() for weight in weights])


@imitates(aten._cudnn_rnn_backward.default)
def backward(x, weights, stride, flat, hidden, cell, out, grad, last_hidden_grad, last_cell_grad, *options):
    *_, batch_first, dropout, _, _, _, _, reserve, _ = options
    seed, element_size = reserve.view(torch.int64).tolist()
    if element_size != x.element_size():
        raise RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM")
    layers = _unroll(_time_first(x, batch_first).float(), weights, hidden, cell, dropout, seed)
    grad = _time_first(_or_zeros(grad, out), batch_first)
    hidden_grads, cell_grads = list(_or_zeros(last_hidden_grad, hidden)), list(_or_zeros(last_cell_grad, cell))
    weight_grads = []
    for layer, (inputs, mask, gates, hiddens, cells) in reversed(list(enumerate(layers))):
        from_input, from_hidden, *_ = _weights_of(layer, weights)
        gate_grads = []
        for time, (i, f, g, o) in reversed(list(enumerate(gates))):
            of_hidden, squashed = grad[time] + hidden_grads[layer], cells[time + 1].tanh()
            of_cell = cell_grads[layer] + of_hidden * o * (1 - squashed**2)
            of_i, of_f = of_cell * g * i * (1 - i), of_cell * cells[time] * f * (1 - f)
            of_g, of_o = of_cell * i * (1 - g**2), of_hidden * squashed * o * (1 - o)
            gate_grads.insert(0, torch.cat([of_i, of_f, of_g, of_o], 1))
            hidden_grads[layer], cell_grads[layer] = gate_grads[0] @ from_hidden, of_cell * f
        grad, rows = torch.stack(gate_grads) @ from_input * mask, torch.cat(gate_grads)
        weight_grads[:0] = [rows.T @ inputs.flatten(0, 1), rows.T @ hiddens[:-1].flatten(0, 1), *[rows.sum(0)] * 2]
    buffer = torch.cat([each.flatten() for each in weight_grads]).to(x.dtype)
    windows = buffer.split([weight.numel() for weight in weights])
    return (
        _time_first(grad.to(x.dtype), batch_first),
        torch.stack(hidden_grads).to(x.dtype),
        torch.stack(cell_grads).to(x.dtype),
        [window.view_as(weight) for window, weight in zip(windows, weights)],
    )


def _or_zeros(grad, like):
    return torch.zeros_like(like, dtype=torch.float32) if grad is None else grad.float()
