"""The errors that Kernwright raises."""


class KernwrightError(Exception):
    """The base of every error that Kernwright raises on purpose."""


class InvalidArgumentError(KernwrightError, ValueError):
    """A call that cannot be carried out as written. Nothing has run."""


class UnsupportedError(InvalidArgumentError):
    """A valid problem that this device or its back end cannot run."""


class DeviceError(KernwrightError):
    """No working device, or a driver that refused an allocation or a launch."""


class RefusedError(DeviceError):
    """A kernel that a driver will not build or launch. Another variant may run."""


class BuildError(RefusedError):
    """A kernel that the driver's compiler rejected."""


class NotTunedError(KernwrightError, LookupError):
    """Strict mode found no current tuned record."""


class TuningError(KernwrightError):
    """Tuning ended without a candidate that gives the right answer."""


class DatabaseError(KernwrightError):
    """A tuning database or records file that is damaged, too new, or cannot be written."""


def invalid(argument: str, value: object, expected: str) -> InvalidArgumentError:
    """Builds the error for a bad argument, in the one form that all of them share."""
    shown = " ".join(repr(value).split())
    if len(shown) > 80:
        shown = shown[:77] + "..."
    return InvalidArgumentError(f"{argument} is {shown}; expected {expected}")
