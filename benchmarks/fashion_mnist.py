"""Unpacks Fashion-MNIST into a folder for the env `image_folder`. Its test set becomes val/."""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def unpack(source: Path, split: Path, prefix: str) -> None:
    pixels, labels = (
        np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{prefix}-images-idx3-ubyte.gz", 16),
            (f"{prefix}-labels-idx1-ubyte.gz", 8),
        )
    )
    folders = [split / name for name in CLASSES.split()]
    for folder in folders:
        folder.mkdir(parents=True)
    for number, (image, label) in enumerate(zip(pixels.reshape(-1, 28, 28), labels, strict=True)):
        Image.fromarray(image).save(folders[label] / f"{number:05d}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--source", type=Path, default=DEBIAN, help="holds the four .gz files")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")
    if len(list(arguments.source.glob("*-ubyte.gz"))) < 4:
        parser.error(f"{arguments.source} lacks the data: apt-get install dataset-fashion-mnist")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.out.parent) as scratch:
        draft = Path(scratch, "images")
        unpack(arguments.source, draft / "train", "train")
        unpack(arguments.source, draft / "val", "t10k")
        draft.rename(arguments.out)


if __name__ == "__main__":
    main()
