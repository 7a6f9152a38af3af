"""A counter that trains in seconds: a small head on a frozen backbone's cached features."""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from psgcnet.errors import NetworkError
from psgcnet.inference.result import Result
from psgcnet.kernels import BayesianLoss
from psgcnet.media.pixels import Box, Patch, RegionReader
from psgcnet.model.checkpoint import Checkpoint, load_backbone, load_checkpoint
from psgcnet.model.metadata import FEATURE_STRIDE, STRIDE, Metadata
from psgcnet.model.network import NetworkOutputs, PSGCNet
from psgcnet.runtime import resolve_model_path
from psgcnet.survey.window_files import LabeledPoint
from psgcnet.train.class_loss import compute_class_loss, render_class_target
from psgcnet.train.crop_sampling import orient_crop
from psgcnet.train.setup import copy_weights

_BACKBONE = "timm/convnext_atto.d2_in1k"
_HEAD_CHANNELS = 64
_CONTEXT = 256
_COPIES_PER_WINDOW = 4  # augmented
_ZOOM, _BRIGHTNESS = 1.25, 1.3  # the maximum factors
_BATCH_SIZE = 2
_LEARNING_RATE = 5e-4  # at 2e-3, the head collapses to a constant
_WEIGHT_DECAY = 0.05
_EMA_RATE = 0.03
_MAX_GRADIENT_NORM = 10.0


class View(NamedTuple):
    """A window with its margin. Coordinates are input pixels from the window's corner."""

    patch: Patch  # at any resolution
    box: Box  # of the patch
    window_size: tuple[float, float]
    scales: tuple[float, float]  # from input pixels to the network's


class Features(NamedTuple):
    skip: Tensor | None  # (1, C, H / 8, W / 8), FP16
    deep: Tensor  # (1, C, H / 16, W / 16), FP16
    mask: Tensor  # (1, 1, H / 8, W / 8), true in the window
    box: Box  # that the maps cover


class Example(NamedTuple):
    features: Features
    points: Tensor  # (N, 2), in the network's pixels
    labels: list[str]


def load_initial_model(model: str | os.PathLike[str] | None, seed: int = 0) -> Checkpoint:
    """Return `model`, or else an untrained head on ImageNet features, which has no `training`."""
    if model is not None:
        network, metadata, _ = load_checkpoint(resolve_model_path(model, ".pth"))
        return Checkpoint(network, replace(metadata, training=metadata.training or {"steps": 0}))
    torch.manual_seed(seed)
    network = PSGCNet(_BACKBONE, False, False, _CONTEXT, head_channels=_HEAD_CHANNELS)
    try:
        load_backbone(network, "imagenet")
    except NetworkError as error:
        remedy = 'connect to the internet once, or start from `model="crowd"`'
        raise NetworkError(error.cause, remedy) from error
    return Checkpoint(network.eval(), Metadata(network.architecture))


class QuickModel:
    """BatchNorm always uses stored statistics, because a batch has only a few windows."""

    def __init__(self, initial: Checkpoint, seed: int = 0) -> None:
        self.metadata = initial.metadata
        self.is_trained = bool(initial.metadata.training)
        self.step_count = 0
        self._random = np.random.default_rng(seed)
        self._loss = BayesianLoss(count_weight=1.0)
        self._set_network(initial.network)

    def set_classes(self, names: Sequence[str]) -> None:
        if list(names) == list(self.metadata.classes):
            return
        architecture = replace(self.network.architecture, class_count=len(names))
        network = PSGCNet(**asdict(architecture))
        copy_weights(Checkpoint(self.network, self.metadata), network, names)
        classes = {name: [name] for name in names}
        self.metadata = replace(self.metadata, architecture=architecture, classes=classes)
        self._set_network(network)

    def encode(self, view: View) -> Features:
        return self._create_example(view, [], augment=False).features

    def create_examples(self, view: View, points: Sequence[LabeledPoint]) -> list[Example]:
        """The first example is the view itself, and the others are augmented copies."""
        return [
            self._create_example(view, points, augment=index > 0)
            for index in range(_COPIES_PER_WINDOW)
        ]

    @torch.no_grad()
    def predict(self, features: Features) -> Result:
        density = self.network.compute_class_density(_run_head(self.network, features))
        left, top, right, bottom = features.box
        cell = ((right - left) / density.shape[3], (bottom - top) / density.shape[2])
        class_density = (density * features.mask)[0].numpy()
        return Result(class_density, cell, features.box, tuple(self.metadata.classes))

    def fit(self, examples: Sequence[Example], recent: Sequence[Example], step_count: int) -> None:
        """Continue training. The `recent` examples are drawn more often.

        So are those with many points, because empty windows bias an L1 loss toward zero.
        """
        weights = np.sqrt([len(example.labels) + 1 for example in examples])
        batches = self._random.choice(
            len(examples), (step_count, _BATCH_SIZE), p=weights / weights.sum()
        )
        if not self.is_trained:
            self._initialize_batch_norm(examples)
        for step, indices in enumerate(batches.tolist()):
            batch = [examples[index] for index in indices]
            if recent and step % 8 == 0:
                batch[0] = recent[int(self._random.integers(len(recent)))]
            for example in batch:
                self._compute_loss(example).backward()
            nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.step_count += 1
            with torch.no_grad():
                rate = max(_EMA_RATE, 1 / (1 + 0.1 * self.step_count))
                torch._foreach_lerp_(self._ema_parameters, self._parameters, rate)
        self.is_trained = True

    def _set_network(self, network: PSGCNet) -> None:
        """`self.network` is the EMA. It shares the backbone with the network that is trained."""
        network.to(memory_format=torch.channels_last)
        network.eval().backbone.requires_grad_(False)
        self.network = network
        self._trained_network = copy.deepcopy(network, {id(network.backbone): network.backbone})
        self._parameters = _list_head_parameters(self._trained_network)
        self._ema_parameters = _list_head_parameters(network)
        self._optimizer = torch.optim.AdamW(
            self._parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
        )

    @torch.no_grad()
    def _initialize_batch_norm(self, examples: Sequence[Example]) -> None:
        for name, layer in self.network.named_modules():
            if isinstance(layer, nn.BatchNorm2d) and not name.startswith("backbone"):
                layer.train().momentum = None
        for example in examples:
            _run_head(self.network, example.features)
        self._set_network(self.network)

    @torch.no_grad()
    def _create_example(
        self, view: View, points: Sequence[LabeledPoint], *, augment: bool
    ) -> Example:
        zoom, brightness = 1.0, 1.0
        flip_x = flip_y = transpose = False
        if augment:
            zoom, brightness = np.power([_ZOOM, _BRIGHTNESS], self._random.uniform(-1, 1, 2))
            flip_x, flip_y, transpose = (self._random.random(3) < 0.5).tolist()

        start, stop = np.reshape(view.box, (2, 2))
        cell_counts = np.round((stop - start) * view.scales * zoom / FEATURE_STRIDE).clip(1)
        size = FEATURE_STRIDE * cell_counts.astype(int)
        scales = size / (stop - start)
        patch_size = (view.patch.rgb.shape[1], view.patch.rgb.shape[0])
        reader = RegionReader.from_patch(view.patch, patch_size)
        rgb, valid = reader.read((0, 0, *patch_size), tuple(size.tolist()))

        x, y = (
            start[axis] + np.arange(STRIDE / 2, size[axis], STRIDE) / scales[axis]
            for axis in (0, 1)
        )
        mask = np.outer((y >= 0) & (y < view.window_size[1]), (x >= 0) & (x < view.window_size[0]))
        if valid is not None:
            mask &= valid[STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]
        coordinates = (np.reshape([point[:2] for point in points], (-1, 2)) - start) * scales
        coordinates = np.where([flip_x, flip_y], size - coordinates, coordinates)
        if transpose:
            coordinates = coordinates[:, ::-1]

        def orient(array: NDArray) -> Tensor:
            oriented = orient_crop(array, flip_x=flip_x, flip_y=flip_y, transpose=transpose)
            return torch.from_numpy(oriented.copy())[None]

        images = (orient(rgb).permute(0, 3, 1, 2) * float(brightness / 255)).clamp(max=1)
        skip, deep = self.network.extract_features(images)
        skip = None if skip is None else skip.half()
        features = Features(skip, deep.half(), orient(mask)[None], view.box)
        labels = [point.label for point in points]
        return Example(features, torch.tensor(coordinates.astype(np.float32)), labels)

    def _compute_loss(self, example: Example) -> Tensor:
        features, points, labels = example
        density, class_logits, _ = _run_head(self._trained_network, features)
        loss = self._loss(density, [points], mask=features.mask)
        if class_logits is None:
            return loss
        one_hot = [[label == name for label in labels] for name in self.metadata.classes]
        target = render_class_target(points, torch.tensor(one_hot).float(), density.shape[2:])
        return loss + compute_class_loss(class_logits, target[None], features.mask)


def _list_head_parameters(network: PSGCNet) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _run_head(network: PSGCNet, features: Features) -> NetworkOutputs:
    skip = None if features.skip is None else features.skip.float()
    return network.decode_features(skip, features.deep.float())
