"""Batches of crops, rendered by a Triton kernel from images that stay on the GPU."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgcnet.errors import summarize_exception
from psgcnet.kernels import PackedPoints
from psgcnet.kernels.augmentation import CropParameters, render_crops
from psgcnet.media.pixels import RegionReader, convert_box_to_decoded
from psgcnet.model.metadata import STRIDE
from psgcnet.parallel import map_in_threads
from psgcnet.runtime import cuda
from psgcnet.train.augmentation import CONTRAST_PIVOT, Crop, CropRenderer
from psgcnet.train.batches import Batch, describe_batch, pack_targets
from psgcnet.train.crop_sampling import CropDescription, CropSampler
from psgcnet.train.image_store import ImageStore, StoredImage
from psgcnet.train.rotation import rotate_crops

_MAX_MEMORY_FRACTION = 0.25  # of the free GPU memory; the activations need the rest
_MAX_MEAN_DIFFERENCE = 1.0  # gray levels

logger = logging.getLogger(__name__)

# What a worker thread prepared: pixels to upload, a rendered crop, or None for a stored image.
type _Prefetched = RegionReader | Crop | None


class _PreparedBatch(NamedTuple):
    descriptions: list[CropDescription]
    prefetched: list[_Prefetched]
    points: PackedPoints
    mean_count: float
    class_targets: Tensor | None


class DeviceBatchLoader:
    """A crop whose image the store does not accept is rendered on the host, and uploaded."""

    def __init__(
        self,
        sampler: CropSampler,
        renderer: CropRenderer,
        device: torch.device,
        capacity: int | None = None,
    ) -> None:
        if capacity is None:
            sizes = {id(sample.image): sample.image.size for sample in sampler.samples}
            dataset_bytes = sum(3 * width * height for width, height in sizes.values())
            free_bytes, _ = torch.cuda.mem_get_info(device)
            capacity = min(dataset_bytes, int(_MAX_MEMORY_FRACTION * free_bytes))
        self.is_kernel_verified: bool | None = None  # None until its first launch
        self._sampler = sampler
        self._renderer = renderer
        self._device = device
        self._store = ImageStore(capacity, device)

    def load(self, batch_indices: Iterable[int], batch_size: int) -> Generator[Batch, None, None]:
        def prepare(batch_index: int) -> _PreparedBatch:
            descriptions = describe_batch(self._sampler, batch_index, batch_size)
            prefetched = [self._prefetch(description) for description in descriptions]
            return _PreparedBatch(descriptions, prefetched, *pack_targets(descriptions))

        with closing(map_in_threads(prepare, batch_indices)) as prepared_batches:
            yield from map(self._render, prepared_batches)

    def _prefetch(self, description: CropDescription) -> _Prefetched:
        if self.is_kernel_verified is False:
            return self._renderer.render(description)
        if self._store.get(description.sample.image):
            return None
        reader = self._renderer.decode(description)
        return reader if self._store.accepts(reader) else self._renderer.render(description)

    def _render(self, prepared: _PreparedBatch) -> Batch:
        descriptions = prepared.descriptions
        for description, prefetched in zip(descriptions, prepared.prefetched, strict=True):
            image = description.sample.image
            if isinstance(prefetched, RegionReader) and not self._store.get(image):
                self._store.add(image, prefetched)
        # Looked up after the uploads, which may have evicted an image of this batch.
        stored_images = [self._store.get(description.sample.image) for description in descriptions]

        width, height = self._sampler.augmentation.size
        frames = self._store.buffer.new_empty((len(descriptions), height, width, 3))
        mask_shape = (len(descriptions), 1, height // STRIDE, width // STRIDE)
        mask = frames.new_empty(mask_shape, dtype=torch.bool)
        if any(stored_images) and self.is_kernel_verified is None:
            self.is_kernel_verified = self._verify_kernel(descriptions, stored_images, frames, mask)
        elif self.is_kernel_verified:
            self._launch_kernel(descriptions, stored_images, frames, mask)

        for index, crop in enumerate(prepared.prefetched):
            if stored_images[index] and self.is_kernel_verified:
                continue
            if not isinstance(crop, Crop):
                crop = self._renderer.render(descriptions[index])
            frames[index] = self._upload(torch.from_numpy(crop.rgb.copy()))
            mask[index, 0] = self._upload(torch.from_numpy(crop.mask.copy()))
        frames, mask = rotate_crops(frames, mask, descriptions)

        points = PackedPoints._make(
            [None if part is None else self._upload(part) for part in prepared.points]
        )
        class_targets = prepared.class_targets
        if class_targets is not None:
            class_targets = self._upload(class_targets)
        return Batch(frames, points, mask, prepared.mean_count, class_targets)

    def _upload(self, tensor: Tensor) -> Tensor:
        return cuda.upload_tensor(tensor, self._device)

    def _launch_kernel(
        self,
        descriptions: list[CropDescription],
        stored_images: list[StoredImage | None],
        frames: Tensor,
        mask: Tensor,
    ) -> None:
        rows = list(map(_convert_to_parameters, descriptions, stored_images))
        parameters = self._upload(torch.from_numpy(np.array(rows, np.float64)))
        render_crops(self._store.buffer, parameters, frames, mask)

        if any(description.ignored_cells is not None for description in descriptions):
            is_counted = np.ones(mask.shape, bool)
            for index, description in enumerate(descriptions):
                if description.ignored_cells is not None:
                    is_counted[index, 0] = ~description.ignored_cells
            mask &= self._upload(torch.from_numpy(is_counted))

    def _verify_kernel(
        self,
        descriptions: list[CropDescription],
        stored_images: list[StoredImage | None],
        frames: Tensor,
        mask: Tensor,
    ) -> bool:
        """Launch the kernel, and return whether it rendered the host's crops."""
        try:
            self._launch_kernel(descriptions, stored_images, frames, mask)
            for index in (index for index, stored in enumerate(stored_images) if stored):
                expected = self._renderer.render(descriptions[index])
                difference = np.abs(frames[index].cpu().numpy().astype(int) - expected.rgb).mean()
                if difference > _MAX_MEAN_DIFFERENCE:
                    raise ValueError(f"its crops differ by {difference:.1f} gray levels")
                if not np.array_equal(mask[index, 0].cpu().numpy(), expected.mask):
                    raise ValueError("its padding masks differ")
        except Exception as error:  # Triton's compiler has no common error class
            logger.warning("augmenting on the host, not the GPU: %s", summarize_exception(error))
            return False
        return True


def _convert_to_parameters(
    description: CropDescription, stored: StoredImage | None
) -> CropParameters:
    if stored is None:
        return CropParameters()
    corners = convert_box_to_decoded(description.box, description.sample.image.size, stored.size)
    (left, top), (right, bottom) = corners.tolist()
    content_width, content_height = description.content_size
    color = description.color
    red, green, blue = (1, 1, 1) if color is None else (color.brightness * color.tint).tolist()
    return CropParameters(
        image_offset=stored.offset,
        image_width=stored.size[0],
        image_height=stored.size[1],
        left=left,
        top=top,
        step_x=(right - left) / content_width,
        step_y=(bottom - top) / content_height,
        content_width=content_width,
        content_height=content_height,
        flip_x=description.flip_x,
        flip_y=description.flip_y,
        transpose=description.transpose,
        contrast=1 if color is None else color.contrast,
        red_gain=red,
        green_gain=green,
        blue_gain=blue,
        contrast_pivot=CONTRAST_PIVOT,
    )
