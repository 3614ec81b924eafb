import sys

from .cli import main

sys.exit(main(prog="python -m nvfp4_gemv"))
