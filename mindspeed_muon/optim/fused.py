"""MuonAdamW's two steps as plain functions, for callers who keep their own state. Rates may be 0-D tensors."""

from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_muon.core.coefficients import NANOCHAT
from mindspeed_muon.core.device import fp32_products
from mindspeed_muon.core.rule import Rule
from mindspeed_muon.core.variants import Scalar, add_cautious_decay, normalize_neurons
from mindspeed_muon.optim import checks
from mindspeed_muon.optim.matrices import batcher


def nanochat_rule(like: Tensor, ns_steps: int, ns_dtype: torch.dtype | None = None) -> Rule:
    matrices = batcher(like, NANOCHAT[:ns_steps], ns_dtype, norm_margin=(1.01, 1e-6))
    plain = Rule(matrices, "normuon", nesterov=True, scale_mode="shape_scaling", allow_tf32=False)
    return replace(plain, cautious_decay=True, scaled_decay=True)


def check_ns_steps(steps: object) -> None:
    checks.require(type(steps) is int and 1 <= steps <= len(NANOCHAT), "ns_steps", steps, "an integer from 1 to 5")


@torch.no_grad()
def adamw_step_fused(
    p: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step_t: Scalar,
    lr_t: Scalar,
    beta1_t: Scalar,
    beta2_t: Scalar,
    eps_t: Scalar,
    wd_t: Scalar,
) -> None:
    """AdamW's step number `step_t`, counted from 1, in place."""
    grad = grad.to(exp_avg.dtype)
    exp_avg.mul_(beta1_t).add_(grad * (1 - beta1_t))
    exp_avg_sq.mul_(beta2_t).addcmul_(grad, grad * (1 - beta2_t))
    denominator = (exp_avg_sq / (1 - beta2_t**step_t)).sqrt_().add_(eps_t)
    p.mul_(1 - lr_t * wd_t).sub_((exp_avg / denominator).mul_(lr_t / (1 - beta1_t**step_t)))


@torch.no_grad()
def muon_step_fused(
    stacked_grads: Tensor,
    stacked_params: Tensor,
    momentum_buffer: Tensor,
    second_momentum_buffer: Tensor,
    momentum_t: Scalar,
    lr_t: Scalar,
    wd_t: Scalar,
    beta2_t: Scalar,
    ns_steps: int,
    red_dim: int,
) -> None:
    """Nesterov momentum, Newton-Schulz, NorMuon and cautious decay on [count, rows, columns], in place.

    The second moment has size 1 along `red_dim`. `lr_t` must already hold the factor for the shape.
    """
    check_ns_steps(ns_steps)
    checks.check_choice("red_dim", red_dim, (-1, -2))
    wanted = list(stacked_params.shape)
    wanted[red_dim] = 1
    shape = list(second_momentum_buffer.shape)
    checks.require(len(wanted) == 3 and shape == wanted, "second_momentum_buffer", shape, f"the 3-D shape {wanted}")

    dtype = torch.promote_types(momentum_buffer.dtype, torch.float32)
    gradients = stacked_grads.to(dtype)
    momentum_buffer.mul_(momentum_t).add_(gradients * (1 - momentum_t))
    with fp32_products(gradients.device.type, allow_tf32=False):
        iteration = nanochat_rule(gradients, ns_steps).batcher.iteration
        update = iteration(gradients * (1 - momentum_t) + momentum_buffer * momentum_t).to(dtype)
    normalize_neurons(update, second_momentum_buffer, beta2_t)
    add_cautious_decay(update, stacked_params, wd_t)
    stacked_params.sub_(update.mul_(lr_t))
