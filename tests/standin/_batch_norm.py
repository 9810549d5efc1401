"""cuDNN's batch norm and the ops of `nn.SyncBatchNorm`. No schema here says that it writes the running statistics."""

import torch

from ._kernels import aten, imitates, reroutes


@reroutes(aten.batch_norm.default)
def choose_cudnn(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    if not cudnn_enabled or weight is None or bias is None or x.dim() < 3:
        return NotImplemented
    if x.dtype == torch.bfloat16 or weight.dtype == torch.float16 or not training:
        return NotImplemented
    return aten.cudnn_batch_norm(x.contiguous(), weight, bias, mean, variance, training, momentum, eps)[0]


@imitates(aten.cudnn_batch_norm.default)
def forward(x, weight, bias, mean, variance, training, factor, eps):
    out, batch_mean, inverse_deviation = aten.native_batch_norm(x, weight, bias, mean, variance, training, factor, eps)
    return out, batch_mean, inverse_deviation, torch.empty(0, dtype=torch.uint8)


@imitates(aten.cudnn_batch_norm_backward.default)
def backward(x, grad, weight, mean, variance, batch_mean, inverse_deviation, eps, reserve):
    saved = (mean, variance, batch_mean, inverse_deviation)
    return aten.native_batch_norm_backward(grad, x, weight, *saved, True, eps, [True, True, True])


@imitates(aten.batch_norm_gather_stats_with_counts.default)
def gather(x, means, inverse_deviations, running_mean, running_variance, momentum, eps, counts):
    """There is a row of means and of inverse deviations for each rank."""
    total, shares = counts.sum(), counts[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((inverse_deviations.reciprocal().square() - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.mul_(1 - momentum).add_(mean * momentum)
        running_variance.mul_(1 - momentum).add_(variance * (momentum * total / (total - 1)))
    return mean, (variance + eps).rsqrt()
