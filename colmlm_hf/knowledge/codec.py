"""Keys as stored bytes: fp16, or the codes of a quantizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.backend import load_faiss, read_index
from colmlm_hf.knowledge.manifest import Manifest

HALF = np.dtype("<f2")


class Codec:
    """A quantized key is FAISS's code and then an fp16 scale.

    Decoding shrinks a key and turns it a little, which would pull every score under the threshold. The scale
    restores the decoded key's length along the true one, so that scores are off by noise alone.
    """

    def __init__(self, dimension: int, quantizer: Any = None) -> None:
        self.dimension, self.quantizer = dimension, quantizer
        self.size = dimension * HALF.itemsize if quantizer is None else quantizer.sa_code_size() + HALF.itemsize

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> "Codec":
        if manifest.quantizer is None:
            return cls(manifest.dimension)
        return cls(manifest.dimension, read_index(folder / manifest.quantizer, "Restore it from a copy."))

    def encode(self, keys: np.ndarray) -> list[bytes]:
        if not np.isfinite(keys).all():
            raise CoLMLMError(
                "The model made a key that is not finite, so it was not stored. Load the model in float32, "
                "or use a checkpoint from before its training diverged."
            )
        if self.quantizer is None or not len(keys):
            return [key.tobytes() for key in keys.astype(HALF)]
        load_faiss()
        codes = self.quantizer.sa_encode(keys)
        scales = 1 / np.maximum((self.quantizer.sa_decode(codes) * keys).sum(1), 0.1)
        return [code.tobytes() + scale.tobytes() for code, scale in zip(codes, scales.astype(HALF), strict=True)]

    def split(self, blobs: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Quantized keys as their codes and their scales."""
        table = self._table(blobs)
        return table[:, : -HALF.itemsize].copy(), table[:, -HALF.itemsize :].copy().view(HALF)

    def decode(self, blobs: Sequence[bytes]) -> np.ndarray:
        if self.quantizer is None or not blobs:
            keys = self._table(blobs).view(HALF).astype(np.float32) if blobs else np.zeros((0, self.dimension), "f")
        else:
            load_faiss()
            codes, scales = self.split(blobs)
            keys = self.quantizer.sa_decode(codes) * scales
        if not np.isfinite(keys).all():
            raise _damaged()
        return keys

    def _table(self, blobs: Sequence[bytes]) -> np.ndarray:
        if any(len(blob) != self.size for blob in blobs):
            raise _damaged()
        return np.frombuffer(b"".join(blobs), np.uint8).reshape(len(blobs), self.size)


def _damaged() -> CoLMLMError:
    return CoLMLMError("The base holds damaged keys. Run `colmlm kb verify`, which computes them again.")
