"""Megatron's own settings that bear on the update."""

ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
# Those that shape the update, and that its scheduler does not take from a checkpoint.
HOST_DEFAULTS = {**ADAM_DEFAULTS, "clip_grad": 1.0, "decoupled_lr": None, "decoupled_min_lr": None}
INTERLEAVE_GLU = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
