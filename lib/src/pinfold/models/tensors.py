"""Reading a model's safetensors files, and checking them against its config."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.data.sources.files import reading
from pinfold.spec.errors import InputError
from pinfold.spec.model import EMBEDDINGS, HEAD, Transformer
from pinfold.store.location import Location

_FLOATS = ("F16", "BF16", "F32", "F64")
_MAX_HEADER_BYTES = 10**8
_REQUEST_BYTES = 2**26
_CHUNK_BYTES, _ROWS_AT_ONCE = 2**22, 1024
_HEAD_NAMES = (
    r"(^|\.)(lm_head|embed_out)\.weight$",
    r"(^|\.)(embed_tokens|wte|word_embeddings|embeddings?)\.weight$",
)
ReadRange = Callable[[int, int], bytes]
"""A function that returns the bytes of a file between two offsets."""


@dataclass(frozen=True)
class _Tensor:
    file: Location
    dtype: str
    shape: list[int]
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        with self.file.open() as stream:
            stream.seek(self.start)
            for at in range(self.start, self.end, _CHUNK_BYTES):
                yield stream.read(min(_CHUNK_BYTES, self.end - at))


class Tensors:
    """The tensors in some safetensors files, which may be in a bucket.

    The safetensors library itself reads only local files.
    """

    def __init__(self, files: Sequence[Location]) -> None:
        self._found: dict[str, _Tensor] = {}
        for file in files:
            with reading(file):
                self._found |= _read_header(file)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._found.items()}

    def read(self, name: str) -> tuple[str, bytearray]:
        """Return the name of a tensor's type, and its bytes."""
        tensor = self._found[name]
        content = bytearray(tensor.end - tensor.start)
        for at in range(0, len(content), _REQUEST_BYTES):
            end = min(len(content), at + _REQUEST_BYTES)
            # A memoryview refuses a short read, where the bytearray itself would shrink.
            memoryview(content)[at:end] = tensor.file.read_range(
                tensor.start + at, tensor.start + end
            )
        return tensor.dtype, content

    def float32(self, name: str) -> Any:
        """Return a tensor of any float type as a NumPy array."""
        dtype, content = self.read(name)
        if dtype not in _FLOATS:
            raise InputError(f"The tensor {name} is quantized, as {dtype}. Give one of floats.")
        return _as_float32(content, dtype).reshape(self.shapes[name])

    @functools.cached_property
    def has_own_head(self) -> bool:
        """Whether an output head is stored that is no copy of the embeddings."""
        head, embeddings = self._found.get(HEAD), self._found.get(EMBEDDINGS)
        if not (head and embeddings):
            return False
        if (head.dtype, head.shape) != (embeddings.dtype, embeddings.shape):
            return True
        return any(a != b for a, b in zip(head.chunks(), embeddings.chunks(), strict=True))

    def check(self, model: Transformer, path: str) -> None:
        if problem := next(iter(self._problems(model)), None):
            raise InputError(
                f"{path} is not the model that its config.json describes: {problem}. Correct the "
                "config, or save the model again with `save_pretrained`."
            )

    def _problems(self, model: Transformer) -> Iterator[str]:
        wanted = {name: list(parameter.shape) for name, parameter in model.tensors.items()}
        for name, shape in wanted.items():
            if not (tensor := self._found.get(name)):
                yield f"it has no tensor {name}"
            elif tensor.shape != shape:
                yield f"{name} has the shape {tensor.shape}, not {shape}"
            elif tensor.dtype not in _FLOATS:
                yield f"{name} is quantized, as {tensor.dtype}"
        for name in self._found:
            if name in wanted:
                continue
            if name == HEAD and self.has_own_head:
                yield f"tie_word_embeddings is true, but it has an {HEAD} of its own"
            elif name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                yield f"nothing would use its tensor {name}"


def read_head_rows(files: Sequence[ReadRange], ids: Sequence[int]) -> Any:
    """Read some rows of a model's output head, which is its embeddings if it has no other.

    `ids` must be sorted. Return None if no tensor has a usual name and a row for each token.
    """
    import numpy as np

    tables = {}
    for read in files:
        data_start = 8 + int.from_bytes(read(0, 8), "little")
        for name, entry in json.loads(read(8, data_start)).items():
            if name != "__metadata__" and len(shape := entry["shape"]) == 2:
                tables[name] = read, data_start + entry["data_offsets"][0], entry["dtype"], shape
    named = (name for pattern in _HEAD_NAMES for name in tables if re.search(pattern, name))
    if (head := next(named, None)) is None:
        return None
    read, start, dtype, (rows, width) = tables[head]
    if rows <= ids[-1] or dtype not in _FLOATS:
        return None
    row_bytes, blocks = width * int(dtype[-2:]) // 8, []
    # Ids that lie near each other are fetched in one request.
    for _, group in itertools.groupby(ids, lambda number: number // _ROWS_AT_ONCE):
        near = np.array(list(group))
        content = read(start + int(near[0]) * row_bytes, start + int(near[-1] + 1) * row_bytes)
        blocks.append(_as_float32(content, dtype).reshape(-1, width)[near - near[0]])
    return np.concatenate(blocks)


def _as_float32(content: bytes | bytearray, dtype: str) -> Any:
    import numpy as np

    if dtype == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        return (np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(content, f"<f{int(dtype[-2:]) // 8}").astype("f4")


def _read_header(file: Location) -> dict[str, _Tensor]:
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise InputError(f"{file} is not a safetensors file. If it is in Git LFS, pull it.")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    tensors = {
        name: _Tensor(file, t["dtype"], t["shape"], *(8 + length + at for at in t["data_offsets"]))
        for name, t in header.items()
    }
    if (size := file.size()) < (end := max((t.end for t in tensors.values()), default=0)):
        raise InputError(f"{file} is cut short: it has {size:,} of {end:,} bytes. Copy it again.")
    return tensors
