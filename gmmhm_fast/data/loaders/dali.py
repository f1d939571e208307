"""The DALI batch producer. It decodes the files in every epoch, JPEG on the GPU, and crops at full resolution."""

import io
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image
from torch import Tensor

from gmmhm_fast.data.cache import ImageCache, require_unchanged
from gmmhm_fast.data.loaders.producers import PREFETCH_BATCHES, BatchProducer
from gmmhm_fast.data.loaders.sampler import EpochPlan
from gmmhm_fast.data.parallel import get_cpu_count, prefetch_map
from gmmhm_fast.data.transforms import Preprocessing

_MAX_THREADS = 8

# B encoded files, the crops' starts [B, 2] and ends [B, 2] as (y, x), and the flips [B].
type PipelineInputs = tuple[list[np.ndarray], np.ndarray, np.ndarray, np.ndarray]


def build_pipeline(
    source: Iterable[PipelineInputs], batch_size: int, preprocessing: Preprocessing, device: torch.device
) -> Pipeline:
    """Build the graph for DALI's CPU or GPU backend. It contains no random operator."""
    device_id = device.index if device.type == "cuda" else None
    thread_count = min(get_cpu_count(), _MAX_THREADS)
    # The dynamic executor exports batches through DLPack, and frees each on a thread that synchronises the whole
    # device, which CUDA forbids during graph capture. The static executor copies them.
    with Pipeline(batch_size=batch_size, num_threads=thread_count, device_id=device_id, exec_dynamic=False) as pipeline:
        encoded_files, roi_start, roi_end, flips = fn.external_source(source, num_outputs=4)
        # Decode whole images: nvImageCodec 0.9 is reported to crash on a region (NVIDIA/nvImageCodec#55).
        images = fn.decoders.image(
            encoded_files,
            output_type=types.RGB,
            adjust_orientation=False,
            device="mixed" if device.type == "cuda" else "cpu",
            affine=False,  # otherwise every rank pins its threads to the same cores
            jpeg_fancy_upsampling=True,  # matches libjpeg
        )
        size = [preprocessing.size] * 2
        images = fn.resize(images, size=size, roi_start=roi_start, roi_end=roi_end, interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in values] for values in (preprocessing.mean, preprocessing.std))
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flips, output_layout="HWC"))
    return pipeline


class DaliProducer(BatchProducer):
    """Reads `paths`, which has one file per entry of `cache`."""

    def __init__(
        self, paths: np.ndarray, cache: ImageCache, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        super().__init__(cache, preprocessing, device)
        self._paths = paths

    def produce_batches(self, plan: EpochPlan, dtype: torch.dtype) -> Iterator[Tensor]:
        step_count, batch_size = plan.rows.shape
        device = torch.empty(0, device=self.device).device  # resolves the device index
        inputs = prefetch_map(lambda step: self._read_inputs(plan, step), range(step_count), PREFETCH_BATCHES)
        pipeline = build_pipeline(inputs, batch_size, self.preprocessing, device)
        for (outputs,) in DALIGenericIterator(pipeline, ["images"]):
            yield outputs["images"].permute(0, 3, 1, 2).to(device, dtype)

    def _read_inputs(self, plan: EpochPlan, step: int) -> PipelineInputs:
        """Read one step's files. The plan's boxes are in cached pixels, so they are fractional at full resolution."""
        rows, boxes = plan.rows[step], plan.boxes[step]
        entries = self.cache.entries[rows]
        cached_sizes = entries["shape"][:, :2]
        sizes = np.where(entries["is_portable"][:, None], entries["full_size"], cached_sizes)
        starts, ends = boxes[:, :2] * sizes / cached_sizes, (boxes[:, :2] + boxes[:, 2:]) * sizes / cached_sizes
        encoded_files = list(map(self._read_encoded_file, self._paths[rows], entries))
        return encoded_files, starts.astype(np.float32), ends.astype(np.float32), plan.flips[step].astype(np.int32)

    def _read_encoded_file(self, path: str, entry: np.void) -> np.ndarray:
        """Return the file, or a BMP of its cached pixels: DALI lacks DICOM and differs on 16 bits, alpha and CMYK."""
        if entry["is_portable"]:
            require_unchanged(path, entry)  # a corrupt file would abort the pipeline without its name
            return np.fromfile(path, np.uint8)
        pixels, bitmap = self.cache.get_image(entry), io.BytesIO()
        Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))).save(bitmap, "BMP")
        return np.frombuffer(bitmap.getbuffer(), np.uint8)
