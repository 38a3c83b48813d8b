"""An exception for each moe_status. Its text is the library's reason."""


class Error(Exception):
    """The base of all that moe-runtime raises."""


class ArgumentError(Error, ValueError):
    """An argument breaks a rule."""


class UnsupportedError(Error):
    """The request is valid, but nothing here can serve it."""


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out."""


class FileError(Error, OSError):
    """A file could not be read."""


class FormatError(Error, ValueError):
    """A file's contents are wrong."""


class DeviceError(Error):
    """The device or its driver is missing or failed."""


_BY_STATUS = dict(
    enumerate((ArgumentError, UnsupportedError, OutOfMemoryError, FileError, FormatError, DeviceError), 1)
)


def from_status(status: int, message: str) -> Error:
    """Called by the extension."""
    return _BY_STATUS.get(status, Error)(message)
