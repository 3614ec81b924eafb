"""`nvfp4-gemv`. Each command is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .._version import VERSION
from . import bench, check, demo, generate, info, quantize

_COMMANDS = {
    "demo": demo,
    "info": info,
    "check": check,
    "bench": bench,
    "quantize": quantize,
    "generate": generate,
}


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """`prog` is the name in help and errors: by default, that of the script."""
    parser = argparse.ArgumentParser(prog=prog, description="NVFP4 products.")
    parser.add_argument("--version", action="version", version=f"nvfp4_gemv {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    prefix, usual_format = f"{parser.prog} {args.command}", warnings.formatwarning
    # A line of this package's source tells the command's user nothing.
    warnings.formatwarning = lambda message, *_, **__: f"{prefix}: warning: {message}\n"
    try:
        status = int(_COMMANDS[args.command].run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"{prefix}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = usual_format
