"""Tiny copies of the downloads, each in the form that its archive unpacks to."""

import gzip
import json
import pickle
import struct

import numpy as np
from PIL import Image
from scipy.io import savemat

PHOTO = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def picture(path, pixels=PHOTO):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def class_folders(root, counts):
    for label, count in counts.items():
        (root / label).mkdir(parents=True)
        for number in range(count):
            picture(root / label / f"{number}.png", PHOTO[number : number + 2, :2])
    return root


def ilsvrc_2012(root, edges=None):
    edges = edges or [
        ("n00001740", "n01440764"),
        ("n00001740", "n02075296"),
        ("n00001740", "n03183080"),
        ("n02075296", "n02085620"),
        ("n03183080", "n02666196"),
    ]
    parents, children = map(set, zip(*edges, strict=True))
    for leaf in children - parents:
        picture(root / leaf / f"{leaf}_1.JPEG", PHOTO[:2, :2])
    write(root / "wordnet.is_a.txt", "".join(f"{parent} {child}\n" for parent, child in edges))
    write(root / "words.txt", "".join(f"{node}\tthing\n" for node in sorted(parents | children)))


def omniglot(root, characters=None):
    for character in characters or [
        "images_background/Greek/character01",
        "images_background/Tagalog/character01",
        "images_evaluation/Keble/character01",
    ]:
        picture(root / character / "0108_01.png", ~np.eye(105, dtype=bool))


def aircraft(root, variants=("707-320", "Boeing 717", "F/A-18")):
    data = root / "data"
    write(data / "variants.txt", "".join(f"{variant}\n" for variant in variants))
    write(data / "images_box.txt", "".join(f"{n:07d} 3 5 23 15\n" for n in range(2 * len(variants))))
    for odd, part in enumerate(["trainval", "test"]):
        rows = {f"{2 * n + odd:07d}": variant for n, variant in enumerate(variants)}
        write(data / f"images_variant_{part}.txt", "".join(f"{a} {b}\n" for a, b in rows.items()))
        for photo in rows:
            picture(data / "images" / f"{photo}.jpg")


def cu_birds(root, names=("001.Black_footed_Albatross", "002.Laysan_Albatross")):
    write(root / "classes.txt", "".join(f"{n} {name}\n" for n, name in enumerate(names, 1)))
    for name in names:
        picture(root / "images" / name / f"{name[4:]}_0001_796111.jpg")


def dtd(root, names=("banded", "waffled")):
    for name in names:
        picture(root / "images" / name / f"{name}_0002.jpg")
    write(root / "images/waffled/.directory", "[Dolphin]")
    write(root / "labels/labels_joint_anno.txt")


def quickdraw(root, names=("The Eiffel Tower", "cat")):
    root.mkdir(parents=True)
    for name in names:
        np.save(root / f"{name}.npy", np.resize(PHOTO, (3, 784)))


def fungi(root, names=("0000.Abortiporus biennis", "0001.Achroomyces disciformis")):
    kinds = [{"id": int(name[:4]), "name": name[5:], "supercategory": "Fungi"} for name in names]
    for odd, part in enumerate(["train", "val"]):
        images, annotations = [], []
        for kind in kinds:
            number = 2 * kind["id"] + odd
            file = f"images/{10000 + kind['id']}_{kind['name'].replace(' ', '_')}/AB2010-{number}.JPG"
            if odd == 0 or len(kinds) < 10:
                picture(root / file, PHOTO[:2, :2])
                images.append({"id": number, "file_name": file})
                annotations.append({"id": number + 7, "image_id": number, "category_id": kind["id"]})
        table = {"images": images, "annotations": annotations, "categories": kinds}
        write(root / f"{part}.json", json.dumps(table))


def vgg_flower(root, numbers=(77, 1, 77)):
    for row in range(len(numbers)):
        picture(root / "jpg" / f"image_{row + 1:05d}.jpg")
    savemat(root / "imagelabels.mat", {"labels": np.array([numbers], np.uint8)})


def traffic_sign(root):
    for number in range(2):
        folder = root / "Final_Training" / "Images" / f"{number:05d}"
        picture(folder / "00000_00000.ppm")
        write(folder / f"GT-{number:05d}.csv", "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n")


def mscoco(root, names=("person", "bicycle"), table="annotations/instances_train2017.json"):
    """Each class has a box inside the photo. The first also has one over its corner, and one outside it."""
    picture(root / "train2017" / "000000000009.jpg")
    kinds = [{"id": 2 * n + 1, "name": name} for n, name in enumerate(names)]
    boxes = [(1, [30.2, 0.3, 9.8, 10]), (1, [50, 5, 2, 2])] + [(k["id"], [10.3, 8.2, 10, 5]) for k in kinds]
    rows = [
        {"id": n, "image_id": 9, "category_id": kind, "bbox": box, "segmentation": [[1.0, 2.0]]}
        for n, (kind, box) in enumerate(boxes)
    ]
    images = [{"id": 9, "file_name": "000000000009.jpg", "height": 30, "width": 40}]
    write(root / table, json.dumps({"images": images, "annotations": rows, "categories": kinds}))


def mnist(root):
    images = struct.pack(">4i", 2051, 3, 28, 28) + np.resize(PHOTO, (3, 784)).tobytes()
    write(root / "t10k-images-idx3-ubyte.gz", gzip.compress(images))
    write(root / "t10k-labels-idx1-ubyte.gz", gzip.compress(struct.pack(">2i3B", 2049, 3, 7, 2, 7)))


def _old_pickle(value):
    """With NumPy's module named as it was when CIFAR was published."""
    return pickle.dumps(value, protocol=2).replace(b"numpy._core.", b"numpy.core.")


def cifar10(root):
    batch = {b"data": np.resize(PHOTO, (3, 3072)), b"labels": [1, 0, 1]}
    write(root / "test_batch", _old_pickle(batch))
    write(root / "batches.meta", _old_pickle({b"label_names": [b"airplane", b"automobile"]}))


def cifar100(root):
    batch = {b"data": np.resize(PHOTO, (3, 3072)), b"fine_labels": [1, 0, 1], b"coarse_labels": [0, 0, 0]}
    write(root / "test", _old_pickle(batch))
    names = {b"fine_label_names": [b"apple", b"baby"], b"coarse_label_names": [b"people"]}
    write(root / "meta", _old_pickle(names))
