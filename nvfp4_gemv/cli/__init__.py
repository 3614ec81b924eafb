"""`python -m nvfp4_gemv`. Each command is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import bench, check, demo, generate, info, quantize

_COMMANDS = {
    "demo": demo,
    "info": info,
    "check": check,
    "bench": bench,
    "quantize": quantize,
    "generate": generate,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m nvfp4_gemv", description="NVFP4 products.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return int(_COMMANDS[args.command].run(args))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
