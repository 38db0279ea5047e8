"""Writes a compact copy of VOC and of the chest X-rays, already at the paper's 400 px, in their usual layouts.

VOC's images become lossy WebP, a sixth of their size. Masks and X-rays are lossless, so scores on them do not change.
"""

import argparse
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import fsslab
from fsslab.data.images import read_image, resize_image

IMAGE_SIZE = (400, 400)
WEBP_QUALITY = 80


def save_image(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def compact_voc(source_directory, output_directory, pool):
    def convert_pair(mask_path):
        image = resize_image(read_image(source_directory / "JPEGImages" / f"{mask_path.stem}.jpg"), IMAGE_SIZE)
        save_image(image, output_directory / "JPEGImages" / f"{mask_path.stem}.webp", quality=WEBP_QUALITY)
        class_indices = np.asarray(Image.open(mask_path))
        rows, columns = (np.arange(new) * old // new for old, new in zip(class_indices.shape, IMAGE_SIZE, strict=True))
        output_path = output_directory / "SegmentationClassAug" / mask_path.name
        save_image(class_indices[rows][:, columns], output_path, optimize=True)

    list(pool.map(convert_pair, sorted((source_directory / "SegmentationClassAug").glob("*.png"))))
    shutil.copytree(
        source_directory / "ImageSets/Segmentation", output_directory / "ImageSets/Segmentation", dirs_exist_ok=True
    )


def compact_xrays(source_directory, output_directory, pool):
    dataset = fsslab.load_dataset(source_directory, split="shenzhen")

    def convert_pair(item):
        image, mask = dataset.load(item, IMAGE_SIZE)
        save_image(image, output_directory / "CXR_png" / f"{item.name}.webp", lossless=True)
        save_image(255 * mask, output_directory / "masks" / f"{item.name}_mask.png", optimize=True)

    list(pool.map(convert_pair, dataset.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds VOC2012, with SegmentationClassAug, and LungSegmentation")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        compact_xrays(arguments.data / "LungSegmentation", arguments.output_directory / "LungSegmentation", pool)
        compact_voc(arguments.data / "VOC2012", arguments.output_directory / "VOC2012", pool)


if __name__ == "__main__":
    main()
