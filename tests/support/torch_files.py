"""PyTorch's files, read without PyTorch, and where its samples are."""

import io
import pickle
import shutil
import zipfile
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np

from support import DATA
from support.program import convert

FORMATS = ("dcp", "deepspeed", "megatron")
SAMPLES = sorted(
    str(path.relative_to(DATA))
    for name in FORMATS
    for folder in (DATA / name, DATA / name / "tied-frozen")
    for path in folder.glob("*/")
    if path.is_dir() and path.name != "tied-frozen"
)
DTYPES = {
    "FloatStorage": "<f4",
    "BFloat16Storage": "<u2",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "DoubleStorage": "<f8",
    "ByteStorage": "u1",
    "BoolStorage": "?",
    "IntStorage": "<i4",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
}


def config_of(sample):
    return ["--config", (DATA / sample).parent / "config.json"]


def expected_of(sample):
    return (DATA / sample).parent / "expected.safetensors"


def from_sample(sample, target, *flags):
    return convert(DATA / sample, target, *config_of(sample), *flags)


def copy(sample, tmp_path):
    return shutil.copytree(DATA / sample, tmp_path / "source")


def pickled(text):
    return b"X" + len(text).to_bytes(4, "little") + text.encode()


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Saves a zip again, with valid CRCs, after `change` has seen each entry's name and bytes."""
    with zipfile.ZipFile(path) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in entries.items():
            new.writestr(name, change(name, data))


class Inert:
    """An instance of any class, or the result of any call."""

    def __new__(cls, *arguments):
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state):
        self.state = state


def rebuild(storage, offset, shape, strides, *_):
    steps = [stride * storage.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, steps)


class Unpickler(pickle.Unpickler):
    KNOWN = SimpleNamespace(
        OrderedDict=OrderedDict,
        Size=tuple,
        _rebuild_tensor_v2=rebuild,
        _rebuild_from_type_v2=lambda make, _, arguments, state: make(*arguments),
    )

    def __init__(self, data, archive=None):
        super().__init__(io.BytesIO(data))
        self.archive = archive

    def find_class(self, module, name):
        return getattr(self.KNOWN, name, None) or type(name, (Inert,), {})

    def persistent_load(self, name):
        return np.frombuffer(entry(self.archive, f"data/{name[2]}"), DTYPES[name[1].__name__])


def entry(archive, name):
    """zipfile checks the entry's CRC."""
    return archive.read(archive.namelist()[0].split("/")[0] + "/" + name)


def load(data):
    archive = zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else data)
    return Unpickler(entry(archive, "data.pkl"), archive).load()


def read_metadata(folder):
    return Unpickler((folder / ".metadata").read_bytes()).load().state


def load_dcp(folder):
    """Each key's item, or its tensor put together from its chunks."""
    metadata = read_metadata(folder)
    state = {}
    for index, place in metadata["storage_data"].items():
        key, start = index.state["fqn"], place.state["offset"]
        data = (folder / place.state["relative_path"]).read_bytes()
        value = load(data[start : start + place.state["length"]])
        if isinstance(value, np.ndarray):
            shape = metadata["state_dict_metadata"][key].state["size"]
            whole = state.setdefault(key, np.zeros(shape, value.dtype))
            box = zip(index.state["offset"], value.shape, strict=True)
            whole[tuple(slice(at, at + size) for at, size in box)] = value
        else:
            state[key] = value
    return state


def plain(value):
    """Nested dicts and lists that compare by content, order of keys included."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, Inert):
        return sorted(value.state.items())
    return [plain(item) for item in value] if isinstance(value, list) else value


def pickle_of(value, storages):
    if isinstance(value, np.ndarray):
        storages.append(value.astype("<f4").tobytes())
        name = pickled("storage") + b"ctorch\nFloatStorage\n" + pickled(str(len(storages) - 1))
        storage = b"(" + name + pickled("cpu") + pickle_of(value.size, []) + b"tQ"
        strides = tuple(int(np.prod(value.shape[axis + 1 :])) for axis in range(value.ndim))
        layout = b"".join(pickle_of(part, []) for part in (0, value.shape, strides, False, {}))
        return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tR"
    if isinstance(value, dict):
        return b"}(" + b"".join(pickle_of(x, storages) for kv in value.items() for x in kv) + b"u"
    if isinstance(value, list | tuple):
        items = b"".join(pickle_of(item, storages) for item in value)
        return b"](" + items + b"e" if isinstance(value, list) else b"(" + items + b"t"
    return pickled(value) if isinstance(value, str) else pickle.dumps(value, protocol=2)[2:-1]


def save(path, value):
    """torch.save for plain values and float32 arrays."""
    storages = []
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + pickle_of(value, storages) + b".")
        for number, data in enumerate(storages):
            archive.writestr(f"archive/data/{number}", data)
    return path
