"""A PaddleNLP training job, and how to describe it to reshard and to the real framework."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Job:
    """The fields, and their defaults, are the options of tests/interop/paddle_hybrid.py."""

    model: str = "llama"
    layers: int = 4
    hidden: int = 24
    heads: int = 4
    kv_heads: int = 2
    ffn: int = 26
    vocab: int = 42
    tie: bool = False
    dtype: str = "bf16"
    freeze: str | None = None
    keep_fp32: str | None = None
    experts: int = 4
    lora: str | None = None

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    sharding: int = 1
    strategy: str = "v1"
    fuse_qkv: bool = False
    fuse_ffn: bool = False
    sequence_parallel: bool = False
    overlap: bool = False
    plain: bool = False
    buffer_mb: float | None = None
    segment_size: int | None = None
    paddle_version: int = 3  # not an option: the version that is installed

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def sharded_variant(self):
        return self.sharding > 1 and self.strategy in ("v1", "v2") and not self.plain

    def sharding_flags(self):
        """The flags that need no family."""
        flags = ["--to", "paddle", "--sharding", self.sharding, "--strategy", self.strategy]
        if self.strategy == "v2" and not self.overlap:
            flags += ["--bucket-mb", self.buffer_mb or 256]
        if self.strategy == "stage3":
            flags += ["--segment-size", self.segment_size or 2**20]
        return flags + ["--plain"] * self.plain

    def flags(self):
        """Everything that `reshard convert` would otherwise take from the source."""
        fused = ["qkv"] * self.fuse_qkv + ["ffn"] * self.fuse_ffn
        return [
            *self.sharding_flags(),
            *("--tp", self.tp, "--pp", self.pp, "--vpp", self.vpp, "--ep", self.ep),
            *("--fuse", ",".join(fused) or "none", "--paddle-version", self.paddle_version),
            "--sequence-parallel" if self.sequence_parallel else "--no-sequence-parallel",
            "--overlap" if self.overlap else "--no-overlap",
        ]

    def native_flags(self):
        """The same layout in the native format, which takes none of Paddle's own options."""
        flags = self.but(plain=False).flags()
        version = flags.index("--paddle-version")
        del flags[version : version + 3]  # with its value, and the switch for sequence parallelism
        return [*flags, "--to", "native"]

    def oracle_options(self):
        options = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                option = "--" + field.name.replace("_", "-")
                options.append(option if value is True else f"{option}={value}")
        return options
