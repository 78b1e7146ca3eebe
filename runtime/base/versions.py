"""Which release of torch or transformers a feature needs. docs/devices.md has the same table for users."""

import re
from importlib import import_module


def is_at_least(package: str, release: str) -> bool:
    """Whether the imported `package` is `release`, such as "2.11", or later. A pre-release counts as its release."""
    return _numbers(import_module(package).__version__) >= _numbers(release)


def require(feature: str, package: str, release: str) -> None:
    """Raise a ValueError that names `feature`, unless `package` is `release` or later."""
    if not is_at_least(package, release):
        installed = import_module(package).__version__
        raise ValueError(f"{feature} needs {package} {release} or later, but {installed} is installed.")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
