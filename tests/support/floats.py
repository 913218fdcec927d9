"""Floats of any stored type as float64, and errors in units in the last place."""

import ml_dtypes
import numpy as np

from support import hub

TYPES = {"BF16": ml_dtypes.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8", "I64": "<i8"}


def arrays_in(*paths):
    return {
        name: np.frombuffer(data, TYPES[dtype]).reshape(shape)
        for name, (dtype, shape, data) in hub.stored_in(*paths).items()
    }


def arrays_of(folder):
    return arrays_in(*folder.glob("*.safetensors"))


def as_stored(arrays):
    """As hub.store takes them."""
    names = {np.dtype(dtype): name for name, dtype in TYPES.items()}
    return {name: (names[a.dtype], a.shape, a.tobytes()) for name, a in arrays.items()}


def ulps(got, exact):
    """The largest error of `got`, in the spacing of its type at each exact value."""
    assert got.shape == exact.shape
    facts = ml_dtypes.finfo(got.dtype)
    power = np.floor(np.log2(np.maximum(np.abs(exact), float(facts.smallest_normal))))
    return np.max(np.abs(got.astype("f8") - exact) / 2 ** (power - facts.nmant))
