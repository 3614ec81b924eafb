"""Says how to install an optional package that is missing."""

from __future__ import annotations

import importlib.util


def require_packages(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"checkpoints need {package}; pip install 'PATH[models]', "
                "where PATH is nvfp4_gemv's wheel or its folder",
                name=package,
            )
