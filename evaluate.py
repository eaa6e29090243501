"""The same as `diffusion-rl evaluate`."""

import sys

from diffusion_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
