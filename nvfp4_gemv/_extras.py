"""Says how to install an optional package that is missing."""

from __future__ import annotations

import importlib.util


def require_packages(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"checkpoints need {package}; in nvfp4_gemv's folder, pip install '.[models]'",
                name=package,
            )
