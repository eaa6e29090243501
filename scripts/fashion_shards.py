"""Write Fashion-MNIST (Zalando Research, MIT licence) as captioned WebDataset shards.

Needs Debian's dataset-fashion-mnist, or the data set's own four .gz files in the folder given by --source.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image

from diffusion_rl.io.images import encode
from diffusion_rl.models.vision import load_vision
from diffusion_rl.parallel.precision import has_bf16

SOURCE = Path("/usr/share/datasets/fashion-mnist")
ITEMS = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def read_fashion(split="train", source=SOURCE):
    """Images [N, 32, 32], padded from 28 px, and their labels [N]."""
    images, labels = (source / f"{split}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
    if not images.exists():
        raise SystemExit(f"{images} is missing; install it with: apt-get install dataset-fashion-mnist")
    pixels = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    return np.pad(pixels, ((0, 0), (2, 2), (2, 2))), np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8)[8:]


def write_shards(folder, images, captions, shards):
    """Keys are the shard's number and four digits, as img2dataset writes them."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, rows in enumerate(np.array_split(np.arange(len(images)), shards)):
        with webdataset.TarWriter(str(folder / f"{shard:05}.tar"), encoder=False) as tar:
            for index, row in enumerate(rows):
                picture = encode(Image.fromarray(images[row]), "PNG")
                tar.write({"__key__": f"{shard:05}{index:04}", "png": picture, "txt": captions[row].encode()})


def write_embeddings(folder, images, shards, model):
    folder.mkdir(parents=True, exist_ok=True)
    encoder = load_vision(model)
    for shard, part in enumerate(np.array_split(images, shards)):
        batches = torch.from_numpy(part)[:, None].expand(-1, 3, -1, -1).split(32)
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            np.save(folder / f"img_emb_{shard}.npy", torch.cat([encoder.features(batch) for batch in batches]).numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--count", type=int, default=60000)
    parser.add_argument("--shards", type=int, default=30)
    parser.add_argument("--embed", metavar="MODEL", help="also write this vision model's embeddings")
    args = parser.parse_args()
    pictures, labels = (part[: args.count] for part in read_fashion(source=args.source))
    write_shards(args.folder, pictures, [f"a {ITEMS[label]}" for label in labels], args.shards)
    if args.embed:
        write_embeddings(args.folder / "embeddings", pictures, args.shards, args.embed)
