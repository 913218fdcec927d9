"""Host memory that a save copies a rank's tensors into, and that the next save uses again."""

import mmap
from collections.abc import Sequence

import torch

_ALIGNMENT = 64


class StagingBuffer:
    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_pinned = False

    def _reserve(self, size: int, is_pinned: bool) -> None:
        """PyTorch's own pinned memory is rounded up to a power of two, so this pins plain pages."""
        if size <= self._bytes.numel() and is_pinned <= self._is_pinned:
            return
        if self._is_pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr()))
        self._bytes, self._is_pinned = self._bytes.new_empty(0), False
        # Mapping all pages at once is faster than a fault for each, and than huge pages.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
        self._bytes = torch.frombuffer(pages, dtype=torch.uint8)
        if is_pinned:
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), size, 0)
            )
            self._is_pinned = True

    def stage(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Gives dense copies, which are complete on return and last until the next call."""
        rooms = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._reserve(max(sum(rooms), _ALIGNMENT), bool(gpus))
        copies = []
        start = 0
        for tensor, room in zip(tensors, rooms, strict=True):
            copy = self._bytes[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies.append(copy.copy_(tensor, non_blocking=tensor.is_cuda))
            start += room
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return copies
