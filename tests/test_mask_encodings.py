import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

import fsslab
from fsslab import InputError
from fsslab.data import Item, read_mask
from fsslab.data.masks import VOID, read_label_maps

ROWS, COLUMNS = np.mgrid[:64, :96]
DISC = np.hypot(ROWS - 30, COLUMNS - 30) < 18
SQUARE = (abs(ROWS - 30) < 12) & (abs(COLUMNS - 70) < 12)
IMAGE = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image.astype(np.uint8))).save(path, **options)
    return path


def save_tiff(path, samples, **options):
    tifffile.imwrite(path.with_suffix(".tif"), samples, **options)
    return path.with_suffix(".tif")


def create_palette_image(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def create_reordered_palette_image(labels, colours):
    """Keep only the used colours, with black last, as an encoder may."""
    used, indices = np.unique(labels, return_inverse=True)
    return create_palette_image(len(used) - 1 - indices, colours[used[::-1]])


def load_masks(root, masks, **options):
    for index, mask in enumerate(masks):
        save_image(root / "images" / f"{index}.png", np.roll(IMAGE, index, 0))
        save_image(root / "masks" / f"{index}.png", mask)
    return fsslab.load_dataset(root, **options)


def draw_instances(ids):
    labels = np.zeros((64, 96), np.uint16)
    for index, instance_id in enumerate(ids):
        labels[np.hypot(ROWS - 6 - index // 9 * 10, COLUMNS - 6 - index % 9 * 10) < 3] = instance_id
    return labels


def draw_label_maps(rng, class_count):
    """Return three maps of blocks, lines and single pixels. The first has every class, and the last has none."""
    block_size = int(rng.choice([1, 3, 8]))
    maps = []
    for max_label in (class_count, rng.integers(class_count + 1)):
        labels = rng.integers(max_label + 1, size=(48 // block_size,) * 2).repeat(block_size, 0).repeat(block_size, 1)
        labels[rng.integers(48)] = rng.integers(max_label + 1)
        maps.append(np.pad(labels, 2).astype(np.uint8))
    maps[0][1, 1 : 1 + 2 * class_count : 2] = np.arange(1, class_count + 1)
    return [*maps, np.zeros_like(maps[0])]


def add_alpha(colours, labels):
    return np.dstack([np.where(labels[..., None], colours[labels], 255), 255 * (labels > 0)])


INVERTED_RAMP = np.arange(256)[::-1].repeat(3)
ENCODERS = {
    "index array": lambda path, labels, greys, colours: labels.astype(int),
    "float array": lambda path, labels, greys, colours: greys[labels] / 255,
    "float colours": lambda path, labels, greys, colours: colours[labels] / 255,
    "index PNG": lambda path, labels, greys, colours: save_image(path, labels),
    "index GIF": lambda path, labels, greys, colours: save_image(path.with_suffix(".gif"), labels),
    "index RGB": lambda path, labels, greys, colours: save_image(path, np.dstack([labels] * 3)),
    "grey PNG": lambda path, labels, greys, colours: save_image(path, greys[labels]),
    "grey BMP": lambda path, labels, greys, colours: save_image(path.with_suffix(".bmp"), greys[labels]),
    "16-bit PNG": lambda path, labels, greys, colours: save_image(path, Image.fromarray(labels * np.uint16(1000))),
    "colour PNG": lambda path, labels, greys, colours: save_image(path, colours[labels]),
    "colour WebP": lambda path, labels, greys, colours: save_image(
        path.with_suffix(".webp"), colours[labels], lossless=True
    ),
    "transparent": lambda path, labels, greys, colours: save_image(path, add_alpha(colours, labels)),
    "palette": lambda path, labels, greys, colours: save_image(path, create_palette_image(labels, colours)),
    "white palette": lambda path, labels, greys, colours: save_image(path, create_palette_image(labels, ~colours)),
    "transparent palette": lambda path, labels, greys, colours: save_image(
        path, create_palette_image(labels, ~colours), transparency=0
    ),
    "palette TIFF": lambda path, labels, greys, colours: save_image(
        path.with_suffix(".tif"), create_palette_image(labels, ~colours)
    ),
    "quantised palette": lambda path, labels, greys, colours: save_image(
        path, create_reordered_palette_image(labels, colours)
    ),
    "inverted LUT": lambda path, labels, greys, colours: save_image(
        path, create_palette_image(greys[labels], INVERTED_RAMP)
    ),
    "WhiteIsZero TIFF": lambda path, labels, greys, colours: save_tiff(path, greys[labels], photometric="miniswhite"),
    "big-endian TIFF": lambda path, labels, greys, colours: save_tiff(path, labels.astype(np.uint16), byteorder=">"),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_random_label_maps_round_trip(encoding, tmp_path):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        class_count = int(rng.integers(1, 9))
        expected = draw_label_maps(rng, class_count)
        levels = np.arange(1, class_count + 1) + rng.integers(240)  # neighbouring values, some of them dark
        greys = np.append(0, levels if seed % 2 else np.sort(rng.choice(254, class_count, replace=False)) + 1)
        colours = np.column_stack([greys, *rng.integers(256, size=(2, 1)).repeat(len(greys), 1)]).astype(np.uint8)
        colours[0] = 0
        sources = [
            ENCODERS[encoding](tmp_path / f"{index}.png", labels, greys.astype(np.uint8), colours)
            for index, labels in enumerate(expected)
        ]
        assert np.array_equal(read_label_maps(sources), expected), f"seed {seed}"


@pytest.mark.parametrize("values", [(200, 255), (100, 101), (38, 75), (1, 2)])
def test_single_pixel_class_keeps_its_value(values):
    mask = DISC * values[1]
    mask[30, 30] = values[0]
    maps = read_label_maps([mask])
    assert np.array_equal(maps.values[maps[0]], mask)


def test_stray_edge_pixels_are_not_a_class_but_an_outline_is():
    mask = np.dstack([SQUARE * 255] * 3)
    mask[19, 62:80:4] = 255, 255, 0
    assert np.array_equal(read_mask(mask), SQUARE)
    trimap = np.where(SQUARE, 255, 128 * ((abs(ROWS - 30) < 13) & (abs(COLUMNS - 70) < 13)))
    assert read_label_maps([trimap]).values.tolist() == [0, 128, 255]


def test_fss_masks_match_the_benchmark_threshold(shared):
    for path in (shared / "data/segmentation/FSS-1000").glob("*/*.png"):
        assert (read_mask(path) != (np.asarray(Image.open(path).convert("L")) >= 128)).mean() < 2e-4, path


def test_masks_with_one_value_each_share_their_classes():
    assert read_label_maps([DISC * 38, SQUARE * 75]).values.tolist() == [0, 38, 75]
    assert np.array_equal(read_label_maps([DISC, SQUARE * 255]), [DISC, SQUARE])


@pytest.mark.parametrize("ignore_index", [255, 65535, -1])
def test_ignore_index_is_not_the_object(ignore_index):
    assert np.array_equal(read_mask(np.where(COLUMNS > 50, ignore_index, DISC)), DISC)


def test_ignore_index_is_decided_for_the_whole_dataset(tmp_path):
    masks = [np.where(SQUARE, VOID, DISC), DISC, SQUARE * VOID]
    data = load_masks(tmp_path, masks)
    assert data.left_out == {"empty mask": ["2.png"]}
    assert np.array_equal([data.mask(item) for item in data.items()], masks[:2])


def test_leave_one_out_does_not_score_ignored_pixels():
    masks = [np.where(SQUARE, VOID, DISC), DISC | SQUARE]
    trust = fsslab.labelling.leave_one_out(fsslab.segmenter("copy-mask"), [IMAGE, IMAGE[::-1]], masks)
    assert trust.each.tolist() == pytest.approx([100, 100 * DISC.sum() / (DISC | SQUARE).sum()])


def test_voc_masks_read_the_same_as_grey_indices(shared):
    for path in sorted((shared / "data/segmentation/VOC2012/SegmentationClass").iterdir())[:30]:
        indices = np.asarray(Image.open(path))
        expected = np.unique(np.where(indices == VOID, 0, indices), return_inverse=True)[1]
        assert np.array_equal(read_label_maps([indices])[0], expected)
        assert np.array_equal(read_label_maps([path])[0], expected)


def test_background_tile_of_a_white_palette_is_empty(tmp_path):
    masks = [create_palette_image(mask, [(255, 255, 255), (200, 0, 0)]) for mask in (DISC, SQUARE, 0 * DISC)]
    assert load_masks(tmp_path, masks).left_out == {"empty mask": ["2.png"]}


def test_black_object_on_white_needs_foreground(tmp_path):
    path = save_image(tmp_path / "inverted.png", 255 * ~DISC)
    method = fsslab.segmenter("copy-mask")
    with pytest.raises(InputError, match=r"inverted\.png.*foreground='black'"):
        method.fit([IMAGE], [path])
    for foreground in ("black", "interior", 0, "0", (0, 0, 0), "#000000"):
        assert np.array_equal(method.fit([IMAGE], [path], foreground=foreground).predict(IMAGE), DISC)
    assert np.array_equal(read_mask(path, foreground="white"), ~DISC)
    with pytest.raises(InputError, match="inverted"):
        read_mask(create_palette_image(~DISC, [(0, 0, 0), (255, 255, 255)]))


def test_saved_predictor_keeps_a_mask_that_fills_the_border(tmp_path):
    fsslab.segmenter("copy-mask").fit([IMAGE], [~DISC]).save(tmp_path / "predictor.safetensors")
    assert np.array_equal(fsslab.load_predictor(tmp_path / "predictor.safetensors").predict(IMAGE), ~DISC)


def test_mixed_polarity_needs_foreground(tmp_path):
    masks = [255 * DISC, 255 * ~SQUARE, 255 * SQUARE]
    with pytest.raises(InputError, match=r"1\.png.*foreground='interior'"):
        load_masks(tmp_path, masks)
    data = fsslab.load_dataset(tmp_path, foreground="interior")
    assert np.array_equal([data.mask(item) for item in data.items()], [DISC, SQUARE, SQUARE])


def test_foreground_selects_a_value_or_a_colour():
    labels = DISC + 2 * SQUARE
    palette_image = create_palette_image(labels, [(0, 0, 0), (255, 0, 0), (0, 0, 255)])
    for mask, foreground in [(labels, 2), (palette_image, 2), (palette_image, "blue"), (palette_image, "0,0,255")]:
        assert np.array_equal(read_mask(mask, foreground=foreground), SQUARE)
    assert np.array_equal(read_mask(labels, foreground="nonzero"), DISC | SQUARE)
    for foreground in (3, "dark", (1, 2)):
        with pytest.raises(InputError, match="`foreground`"):
            read_mask(labels, foreground=foreground)


@pytest.mark.parametrize(
    "id_lists", [[range(1, 7), range(1, 12)], [range(1, 7), range(7, 14)], [range(300, 350)] * 2], ids=str
)
def test_instance_ids_are_one_class(id_lists, tmp_path):
    masks = list(map(draw_instances, id_lists))
    data = load_masks(tmp_path, map(Image.fromarray, masks))
    assert data.counts == {"object": 2}
    assert np.array_equal(data.mask(Item("object", "images/1.png")), masks[1] > 0)


def test_one_mask_of_numbered_components_needs_foreground():
    mask = draw_instances(range(1, 9))
    with pytest.raises(InputError, match="instance ids"):
        read_label_maps([mask])
    assert np.array_equal(read_label_maps([mask], "classes")[0], mask)


@pytest.mark.parametrize(
    "colours", [[0, 128, 255], [(0, 0, 0), (0, 255, 0), (255, 0, 0)], [0, 255, 255], [0, 38, 75]], ids=str
)
@pytest.mark.parametrize("degradation", ["JPEG", "decoded JPEG", "blur"])
def test_soft_masks_share_their_classes(colours, degradation, tmp_path):
    labels = [DISC + 2 * SQUARE, 2 * DISC, 0 * DISC]
    images = [Image.fromarray(np.array(colours, np.uint8)[mask]) for mask in labels]
    sources = [save_image(tmp_path / f"{index}.jpg", image, quality=85) for index, image in enumerate(images)]
    if degradation == "decoded JPEG":
        sources = [np.asarray(Image.open(path)) for path in sources]
    if degradation == "blur":
        sources = [image.filter(ImageFilter.GaussianBlur(1)) for image in images]
    expected = np.minimum(labels, len(set(colours)) - 1)
    assert np.mean(np.array(read_label_maps(sources)) != expected) < 0.003


@pytest.mark.parametrize("factor", [2, 4])
def test_thin_object_reduced_by_area_averaging_is_one_class(tmp_path, factor):
    rows, columns = np.mgrid[: 64 * factor, : 96 * factor]
    lines = [abs(rows - 30 * factor - 0.2 * columns - 3 * np.sin(columns / period)) < 1.6 for period in (5, 9, 14)]
    masks = [Image.fromarray(np.uint8(255) * line).reduce(factor) for line in lines]
    data = load_masks(tmp_path, masks)
    assert data.counts == {"object": 3}
    for item, mask in zip(data.items(), masks, strict=True):
        assert data.mask(item)[np.asarray(mask) >= 128].all() and not data.mask(item)[np.asarray(mask) < 96].any()


def test_separate_thin_lines_are_classes():
    mask = np.zeros((64, 96), np.uint8)
    mask[[10, 20, 30]] = np.array([[64], [128], [191]])
    mask[:, 40] = 255
    assert read_label_maps([mask]).values.tolist() == [0, 64, 128, 191, 255]


def test_close_up_with_black_corners_is_not_inverted(tmp_path):
    close_up = np.hypot(ROWS - 34, COLUMNS - 50) < 56
    data = load_masks(tmp_path, [255 * close_up, 255 * DISC])
    assert np.array_equal([data.mask(item) for item in data.items()], [close_up, DISC])
    with pytest.raises(InputError, match="inverted"):
        read_mask(np.uint8(255) * ~np.roll(DISC, -14, axis=0))
