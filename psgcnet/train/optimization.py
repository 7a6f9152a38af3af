"""The weight update: AdamW, its schedule, gradient clipping, loss scaling and the EMA."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from psgcnet.model.network import PSGCNet
from psgcnet.runtime import cuda
from psgcnet.train.settings import Settings

_WARMUP_FRACTION = 0.03  # of the run
_EMA_FRACTION = 0.1  # the EMA covers about this fraction of the steps so far
_MAX_GRADIENT_NORM = 10.0


class WeightUpdater:
    """On a GPU, the values that change at each step are tensors, so that a graph can replay it."""

    def __init__(self, network: PSGCNet, settings: Settings, loss_scaling: bool) -> None:
        device = network.mean.device
        self.network = network
        self.ema_network = copy.deepcopy(network) if settings.average else network
        self.step_count = 0
        self.optimizer = torch.optim.AdamW(
            network.parameters(), weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.GradScaler(device.type, enabled=loss_scaling)
        self._settings = settings
        self._parameters = list(network.parameters())
        self._weights = _list_float_tensors(network)
        self._ema_weights = _list_float_tensors(self.ema_network)
        self._learning_rate: Tensor | None = None
        self._ema_rate: Tensor | float = 1.0
        if cuda.is_gpu(device):
            self._learning_rate = torch.zeros((), device=device)
            self._ema_rate = torch.ones((), device=device)

    def compute_learning_rate(self, progress: float) -> float:
        peak = self._settings.learning_rate or 0.0
        if self._settings.schedule == "constant":
            return peak
        return peak * min(
            0.05 + progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2
        )

    def begin_step(self, progress: float) -> None:
        """Set the rates of the next update, at the fraction `progress` of the run."""
        learning_rate = self.compute_learning_rate(progress)
        ema_rate = 1 / (1 + _EMA_FRACTION * self.step_count)
        self.step_count += 1
        if isinstance(self._ema_rate, Tensor) and self._learning_rate is not None:
            self.optimizer.param_groups[0]["lr"] = self._learning_rate.fill_(learning_rate)
            self._ema_rate.fill_(ema_rate)
        else:
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self._ema_rate = ema_rate

    def apply_gradients(self) -> None:
        if self._settings.schedule != "constant":
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if not self._settings.average:
            return
        if isinstance(self._ema_rate, Tensor):  # _foreach_lerp_ takes no scalar tensor
            changes = torch._foreach_sub(self._weights, self._ema_weights)
            torch._foreach_mul_(changes, self._ema_rate)
            torch._foreach_add_(self._ema_weights, changes)
        else:
            torch._foreach_lerp_(self._ema_weights, self._weights, self._ema_rate)

    @contextmanager
    def allow_capture(self) -> Iterator[None]:
        """Fused AdamW is always capturable, but warns in eager mode if its flag says so."""
        self.optimizer.param_groups[0]["capturable"] = True
        try:
            yield
        finally:
            self.optimizer.param_groups[0]["capturable"] = False

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "steps": self.step_count,
            "network": self.network.state_dict(),
            "optimiser": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The EMA keeps the weights that the network had at construction."""
        self.step_count = state["steps"]
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


class Snapshot:
    """A copy of all that a step changes. It is restored in place, so graphs remain valid."""

    def __init__(self, updater: WeightUpdater) -> None:
        self._updater = updater
        self._scaler_state = updater.scaler.state_dict()
        self._copies = {id(tensor): tensor.detach().clone() for tensor in self._list_tensors()}

    @torch.no_grad()
    def restore(self) -> None:
        for tensor in self._list_tensors():
            if id(tensor) in self._copies:
                tensor.copy_(self._copies[id(tensor)])
            else:  # optimizer state that the first step created
                tensor.zero_()
        self._updater.optimizer.zero_grad()
        if self._scaler_state:
            self._updater.scaler.load_state_dict(self._scaler_state)

    @torch.no_grad()
    def compute_changes(self) -> dict[str, Tensor]:
        """Return each part's change since the snapshot, as a flat vector."""
        updater = self._updater
        parts = {
            "weights": list(updater.network.parameters()),
            "EMA weights": list(updater.ema_network.parameters()),
            "momentum": [state["exp_avg"] for state in updater.optimizer.state.values()],
        }
        return {
            name: torch.cat([(part - self._copies.get(id(part), 0)).flatten() for part in tensors])
            for name, tensors in parts.items()
        }

    def _list_tensors(self) -> list[Tensor]:
        updater = self._updater
        tensors = [value for state in updater.optimizer.state.values() for value in state.values()]
        for network in (updater.network, updater.ema_network):
            tensors += [*network.parameters(), *network.buffers()]
        return tensors


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
