"""The same as `diffusion-rl train`."""

import sys

from diffusion_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
