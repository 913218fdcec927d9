"""An exception for each rs_status."""


class Error(Exception):
    """The base of the library's failures."""


class UsageError(Error, ValueError):
    """The request cannot be met as it stands."""


class CorruptError(Error):
    """The input is damaged, incomplete or contradicts itself."""


class UnsupportedError(Error):
    """The input is valid, but cannot be handled exactly."""


class FileError(Error, OSError):
    """The operating system refused."""


BY_STATUS: dict[int, type[Exception]] = {
    1: UsageError,
    2: CorruptError,
    3: UnsupportedError,
    4: FileError,
    5: MemoryError,
}
