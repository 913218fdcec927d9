"""An HDF5 archive as {key: array}, read with h5py, under the keys of the safetensors format."""

from urllib.parse import unquote

import h5py
import numpy as np


def bits(dataset):
    """h5py widens bf16 to fp32. The other helpers hold it as uint16."""
    values = np.asarray(dataset[()])
    if values.dtype.itemsize == dataset.id.get_type().get_size():
        return values
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def read(path):
    with h5py.File(path) as file:
        return {
            unquote(name) + ("" if slot == "weight" else f"/{slot}"): bits(dataset)
            for name, group in file.items()
            if name != ".files"
            for slot, dataset in group.items()
        }


def facts(tensors):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in tensors.items()}
