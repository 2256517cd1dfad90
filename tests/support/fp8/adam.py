"""Transformer Engine's FusedAdam, with the narrow state of `--use-precision-aware-optimizer`."""

import torch

FusedSGD = torch.optim.SGD  # Megatron takes both or neither


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        master_weights=False,
        master_weight_dtype=torch.float32,
        exp_avg_dtype=torch.float32,
        exp_avg_sq_dtype=torch.float32,
        use_decoupled_grad=False,
        store_param_remainders=False,
        adam_w_mode=True,
        capturable=False,
        **defaults,
    ):
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, **defaults})
        self._dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype, "master_param": master_weight_dtype}
        self._has_masters, self._gradient = master_weights, "decoupled_grad" if use_decoupled_grad else "grad"
        self._has_remainders = store_param_remainders and master_weights and master_weight_dtype == torch.float32
        self._scales = {}

    def _is_remainder(self, param, name):
        return self._has_remainders and name == "master_param" and param.dtype == torch.bfloat16

    def get_unscaled_state(self, param, name):
        """In fp32, but for a master's remainder, which stays the int16 that it is."""
        stored = self.state[param][name]
        if (param, name) in self._scales:
            return stored.float() * self._scales[param, name]
        return stored if self._is_remainder(param, name) else stored.float()

    def set_scaled_state(self, param, name, value):
        is_remainder = self._is_remainder(param, name)
        assert value.dtype == (torch.int16 if is_remainder else torch.float32)
        if self._dtypes[name] == torch.float16 and value.any():  # unscaled, a second moment would underflow
            self._scales[param, name] = 2 * value.abs().max() / torch.finfo(torch.float16).max
            value = value / self._scales[param, name]
        dtype = torch.int16 if is_remainder else self._dtypes[name]
        self.state[param].setdefault(name, torch.empty_like(value, dtype=dtype)).copy_(value)

    def state_dict(self):
        saved, params = super().state_dict(), self._params()
        saved["state"] = {
            index: {name: self.get_unscaled_state(params[index], name) for name in state}
            for index, state in saved["state"].items()
        }
        return saved

    def load_state_dict(self, saved):
        super().load_state_dict({**saved, "state": {}})
        params = self._params()
        for index, state in saved["state"].items():
            for name, value in state.items():
                dtype = torch.int16 if self._is_remainder(params[index], name) else torch.float32
                self.set_scaled_state(params[index], name, value.to(dtype))

    def _params(self):
        return [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if (gradient := getattr(param, self._gradient, None)) is not None:
                    self._update(param, gradient.float(), group)

    def _update(self, param, gradient, group):
        state, master = self.state[param], self._read_master(param)
        corrected = []
        for name, beta, new in zip(("exp_avg", "exp_avg_sq"), group["betas"], (gradient, gradient**2), strict=True):
            moment = beta * (self.get_unscaled_state(param, name) if name in state else 0) + (1 - beta) * new
            self.set_scaled_state(param, name, moment)
            corrected.append(moment / (1 - beta ** group["step"]))
        update = corrected[0] / (corrected[1].sqrt() + group["eps"]) + group["weight_decay"] * master
        self._write_master(param, master - group["lr"] * update)

    def _read_master(self, param):
        stored = self.state[param].get("master_param")
        if stored is None:
            return param.float()
        if self._is_remainder(param, "master_param"):
            return (param.view(torch.int16).int() * 2**16 + stored).view(torch.float32)
        return self.get_unscaled_state(param, "master_param")

    def _write_master(self, param, master):
        if self._is_remainder(param, "master_param"):
            bits = master.view(torch.int32)
            leading = (bits + 2**15) >> 16
            param.view(torch.int16).copy_(leading)
            self.set_scaled_state(param, "master_param", (bits - leading * 2**16).short())
            return
        param.copy_(master)
        if self._has_masters:
            self.set_scaled_state(param, "master_param", master)
