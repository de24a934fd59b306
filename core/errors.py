"""Every error that convsmith raises. Each is also the built-in that fits."""


class Error(Exception):
    """Base class of all convsmith errors."""

    exit_status = 2


class InvalidValueError(Error, ValueError):
    """An argument has the wrong rank, size or value."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class OutOfRangeError(Error, IndexError, ValueError):
    """An index tensor points outside what it indexes."""


class ActivationError(Error, NotImplementedError, ValueError):
    """The activation is not one that the kernels have."""


class FileError(Error, RuntimeError):
    """An artifact, record file or kit is missing, damaged or cannot be written."""


class NewerFormatError(FileError):
    """A later release wrote this file."""


class MissingKernelError(Error, RuntimeError):
    """No built kernel serves this call, and building one is not allowed."""


class UnsupportedError(Error, RuntimeError):
    """convsmith does not do this, on any machine."""


class MachineError(Error, RuntimeError):
    """This machine lacks a compiler, a driver, a GPU or an instruction set."""

    exit_status = 3


class MissingPackageError(Error, AttributeError):
    """This name of convsmith needs a package that is not installed."""

    exit_status = 3


class CrashError(Error, RuntimeError):
    """A child process died or stopped answering."""

    exit_status = 3


BY_NAME: dict[str, type[Error]] = {kind.__name__: kind for kind in Error.__subclasses__()}
