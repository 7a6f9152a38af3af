"""Resolving the settings that depend on the machine and the data, and building from them."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from psgcnet.data.dataset import Dataset
from psgcnet.data.records import Sample
from psgcnet.data.spacing import compute_spacing, suggest_scale
from psgcnet.errors import ParameterError
from psgcnet.kernels.expected_counts import HAS_TRITON
from psgcnet.media.files import normalize_name
from psgcnet.media.pixels import combine_white_levels
from psgcnet.model.backbones import get_backbone
from psgcnet.model.checkpoint import Checkpoint, load_backbone
from psgcnet.model.folding import is_foldable
from psgcnet.model.metadata import (
    MAX_CLASSES,
    STRIDE,
    TIMM_PREFIX,
    UNNAMED_CLASS,
    Preprocessing,
    merge_classes,
)
from psgcnet.model.network import PSGCNet
from psgcnet.runtime import cuda
from psgcnet.train.augmentation import CropRenderer
from psgcnet.train.batches import Batch, load_host_batches
from psgcnet.train.crop_sampling import Augmentation, CropSampler
from psgcnet.train.settings import DEFAULT_STEPS, Settings

logger = logging.getLogger(__name__)


def choose_precision(precision: str, device: torch.device) -> str:
    """Resolve "auto" by the hardware's support: emulated BF16 is much slower than FP32."""
    if precision == "fp16" and device.type != "cuda":
        raise ParameterError('`precision="fp16"` requires a CUDA GPU', "use auto")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def resolve_settings(
    settings: Settings,
    samples: Sequence[Sample],
    device: torch.device,
    pretrained: Checkpoint | None = None,
) -> Settings:
    """Fill every setting that is None. `pretrained` is the model that `init` names."""
    # `Settings` does not check this bound, because a stored run may exceed it and must resume.
    for name in ("around_points", "hard_negatives"):
        if (value := getattr(settings, name)) > 1:
            raise ParameterError(f"`{name}` must be a fraction from 0 to 1, got {value:g}")
    if pretrained is not None:
        architecture = pretrained.network.architecture
        if settings.backbone not in (None, architecture.backbone):
            cause = f"has the backbone {architecture.backbone}, not {settings.backbone}"
            raise ParameterError(cause, "omit `backbone`", path=settings.init)
        settings = replace(
            settings, backbone=architecture.backbone, psm=architecture.psm, gcm=architecture.gcm
        )

    backbone = settings.backbone or ("vgg19" if device.type == "cuda" else "mobilenet")
    is_georeferenced = all(sample.image.ground_resolution for sample in samples)
    has_limit = settings.steps or settings.epochs or settings.minutes
    return replace(
        settings,
        steps=settings.steps if has_limit else DEFAULT_STEPS,
        backbone=backbone,
        context=min(settings.crop_size) if settings.context is None else settings.context,
        scale=settings.scale or suggest_scale(samples),
        turns=is_georeferenced if settings.turns is None else settings.turns,
        learning_rate=settings.learning_rate or get_backbone(backbone).learning_rate,
    )


def choose_classes(dataset: Dataset, settings: Settings) -> dict[str, list[str]]:
    """Return the `classes` of the model's metadata."""
    groups = dataset.class_groups
    if not groups or (settings.merge_classes and len(groups) > 1):
        return merge_classes(dataset.counted_classes)
    if len(groups) > MAX_CLASSES:
        raise ParameterError(
            f"has {len(groups):,} classes, over the limit of {MAX_CLASSES}",
            "select some with `labels`, or add `merge_classes=True`",
            path=dataset.path,
        )
    return groups


def create_network(
    settings: Settings,
    pretrained: Checkpoint | None = None,
    class_names: Sequence[str] = (UNNAMED_CLASS,),
) -> PSGCNet:
    torch.manual_seed(settings.seed)
    backbone, context = str(settings.backbone), settings.context or None
    head_channels = None if pretrained is None else pretrained.network.architecture.head_channels
    network = PSGCNet(
        backbone, settings.psm, settings.gcm, context, len(class_names), head_channels
    )
    if pretrained is not None:
        copy_weights(pretrained, network, class_names)
    elif settings.weights != "random":
        load_backbone(network, settings.weights)
    if backbone.startswith(TIMM_PREFIX) and not is_foldable(network):
        cause = f"{backbone} cannot be a backbone: folding its BatchNorm layers changes its output"
        raise ParameterError(cause, "choose another `backbone`")
    return network


def copy_weights(source: Checkpoint, network: PSGCNet, class_names: Sequence[str]) -> None:
    """The classifier keeps the rows of the classes whose names match."""
    source_weights = source.network.state_dict()
    source_indices = {
        normalize_name(name): index for index, name in enumerate(source.metadata.classes)
    }
    for key, tensor in network.state_dict().items():
        if not key.startswith(("classifier.", "class_scales")):
            tensor.copy_(source_weights[key])
        elif key in source_weights:
            for index, name in enumerate(map(normalize_name, class_names)):
                if name in source_indices:
                    tensor[index] = source_weights[key][source_indices[name]]


def inherit_scale(settings: Settings, pretrained: Preprocessing) -> Settings:
    """Resize images as another model does, unless `settings` has a scale."""
    if settings.scale is not None:
        return settings
    return replace(
        settings, scale=pretrained.scale, short_side=settings.short_side or pretrained.short_side
    )


def create_preprocessing(
    settings: Settings, samples: Sequence[Sample], ground_resolution: float | None = None
) -> Preprocessing:
    """Images are resampled to `ground_resolution`, which by default is their median GSD."""
    resolutions = list(filter(None, (sample.image.ground_resolution for sample in samples)))
    if ground_resolution is None and resolutions:
        ground_resolution = float(np.median(resolutions))
    return Preprocessing(
        scale=settings.scale or 1.0,
        ground_resolution=ground_resolution,
        white_level=combine_white_levels(sample.image.white_level for sample in samples),
        short_side=settings.short_side,
    )


def warn_if_objects_merge(samples: Sequence[Sample], preprocessing: Preprocessing) -> None:
    """An inherited scale or GSD can shrink other objects to less than one density cell apart."""
    spacing = compute_spacing(samples)
    images = (sample.image for sample in samples)
    scales = [preprocessing.compute_scales(image.size, image.ground_resolution) for image in images]
    scale = float(np.median(scales))
    if spacing is not None and spacing * scale < STRIDE:
        logger.warning(
            "images are resized by %.3g, which leaves objects %.1f pixels apart; set `scale`",
            scale,
            spacing * scale,
        )


def create_sampler(
    settings: Settings,
    samples: Sequence[Sample],
    preprocessing: Preprocessing,
    classes: Mapping[str, Sequence[str]] | None = None,
    hard_negatives: Sequence[Sequence[float]] = (),
) -> CropSampler:
    images = (sample.image for sample in samples)
    scales = [preprocessing.compute_scales(image.size, image.ground_resolution) for image in images]
    augmentation = Augmentation(
        size=settings.crop_size,
        zoom=settings.zoom,
        around_points=settings.around_points,
        color_jitter=settings.colour,
        rotate=bool(settings.turns),
        around_negatives=settings.hard_negatives,
        max_angle=np.radians(settings.rotation),
    )
    return CropSampler(
        samples,
        scales,
        augmentation,
        seed=settings.seed,
        classes=classes,
        hard_negatives=hard_negatives,
    )


def can_augment_on_gpu(device: torch.device) -> bool:
    return cuda.is_gpu(device) and HAS_TRITON


def load_batches(
    settings: Settings,
    samples: Sequence[Sample],
    preprocessing: Preprocessing,
    device: torch.device,
    batch_indices: Iterable[int],
    classes: Mapping[str, Sequence[str]] | None = None,
    hard_negatives: Sequence[Sequence[float]] = (),
) -> Generator[Batch, None, None]:
    sampler = create_sampler(settings, samples, preprocessing, classes, hard_negatives)
    renderer = CropRenderer(preprocessing.white_level)
    if not can_augment_on_gpu(device):
        return load_host_batches(sampler, renderer, batch_indices, settings.batch)
    from psgcnet.train.device_batches import DeviceBatchLoader

    return DeviceBatchLoader(sampler, renderer, device).load(batch_indices, settings.batch)
