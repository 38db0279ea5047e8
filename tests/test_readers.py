import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter

import fsslab
from fsslab import InputError
from fsslab.data import Item, read_image, read_mask
from fsslab.data.masks import read_label_maps, resize_mask

Y, X = np.mgrid[:60, :80]
DISC = np.hypot(Y - 25, X - 30) < 18
GREY = (Y * 3 + X).clip(0, 255).astype(np.uint8)


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return Image.open(buffer)


def painted(colour, ground):
    return np.where(DISC[..., None], colour, ground).astype(np.uint8)


def paletted(*colours):
    image = Image.fromarray(DISC.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def deep_png(values, path):
    """Pillow writes no 16-bit colour."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


MASKS = {
    "bool": DISC,
    "0/1": DISC.astype(int),
    "0/255": DISC * 255,
    "float": DISC * 1.0,
    "16-bit": saved(Image.fromarray(DISC.astype(np.uint16) * 65535), "PNG"),
    "1-bit": saved(Image.fromarray(DISC), "PNG"),
    "palette": saved(paletted((0, 0, 0), (128, 0, 0)), "PNG"),
    "palette of blacks": saved(paletted((0, 0, 0), (0, 0, 0)), "PNG"),
    "palette without black": saved(paletted((68, 1, 84), (253, 231, 37)), "PNG"),
    "GIF": saved(Image.fromarray(DISC), "GIF"),
    "-1/1": 2 * DISC - 1,
    "photograph cut out": np.dstack([GREY, GREY[::-1], GREY, 255 * DISC]).astype(np.uint8),
    "blue": painted((0, 0, 255), 0),
    "opaque RGBA": painted((255, 255, 255, 255), (0, 0, 0, 255)),
    "black on transparency": painted((0, 0, 0, 255), (255, 255, 255, 0)),
    "translucent red": painted((255, 0, 0, 100), 0),
    "soft": Image.fromarray(DISC).convert("L").filter(ImageFilter.GaussianBlur(1)),
    "JPEG": saved(Image.fromarray(DISC).convert("RGB"), "JPEG", quality=60),
    "red JPEG": saved(Image.fromarray(painted((255, 0, 0), 0)), "JPEG", quality=80),
}


@pytest.mark.parametrize("form", MASKS)
def test_masks_as_people_save_them(form):
    mask = read_mask(MASKS[form])
    assert mask.dtype == bool and (mask != DISC).sum() <= (8 if form in ("soft", "JPEG", "red JPEG") else 0)
    assert np.array_equal(read_label_maps([MASKS[form]])[0], mask)


@pytest.mark.parametrize(
    ("name", "mask", "cause"),
    [
        ("a.png", painted((255, 0, 0), 255), "no black"),
        ("a.png", painted((2, 2, 2), 1), "no black"),
        ("a.jpg", painted((3, 3, 3), 0), "JPEG has blurred"),
        ("a.png", painted((255, 255, 255), 255), "covers everything"),
        ("a.png", painted((0, 0, 0), 0), "is empty"),
    ],
)
def test_the_default_method_names_a_mask_that_it_cannot_trust(name, mask, cause, tmp_path):
    Image.fromarray(mask).save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        fsslab.segmenter(image_size=56).fit([GREY], [tmp_path / name])


@pytest.mark.parametrize(
    "mask",
    [DISC + 2 * (X > 70), DISC * 128 + (X > 70) * 255, painted((255, 0, 0), 255)],
    ids=["indices", "greys", "red on white"],
)
def test_masks_of_several_classes_are_refused(mask):
    with pytest.raises(InputError, match="ambiguous"):
        read_mask(mask)


def test_a_photograph_is_no_mask():
    with pytest.raises(InputError, match="swapped"):
        read_mask(fsslab.load_dataset("synthetic-scans").image(Item("lobes", "lobes/0")))


def test_images_as_people_save_them(tmp_path):
    clean, exif = np.dstack([GREY] * 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).rotate(90, expand=True).save(tmp_path / "turned é.v2.PNG", exif=exif)
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / "12-bit.tif")
    Image.fromarray(np.dstack([clean, 0 * GREY])).save(tmp_path / "unused alpha.bmp")
    Image.fromarray(clean).save(tmp_path / "a.webp", lossless=True)
    forms = [Image.fromarray(GREY).convert(mode) for mode in ("L", "P", "LA", "RGBA", "CMYK")]
    for form in [*forms, GREY / 255, GREY / 250, GREY.astype(np.float32), *tmp_path.iterdir()]:
        assert np.array_equal(read_image(form), clean)


def test_unreadable_images_are_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:70])
    for picture, message in [
        (tmp_path / "cut.png", "cut.png"),
        (np.zeros((3, 60, 80)), "height × width"),
        (None, "no picture"),
    ]:
        with pytest.raises(InputError, match=message):
            read_image(picture)


def test_deep_images_keep_their_contrast():
    narrow = GREY // 2 + 20
    assert np.array_equal(read_image(narrow.astype(np.uint16) * 257)[..., 0], narrow)
    assert np.array_equal(read_image(GREY.astype(np.uint16) * 4 + 30_000)[..., 0], GREY)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_twelve_bits_of_colour_keep_every_level(channels, tmp_path):
    colour = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]][: 3 if channels > 2 else 1])
    alpha = [np.full(GREY.shape, 65535)] if channels != 3 else []
    file = deep_png(np.dstack([16 * colour.astype(int), *alpha]), tmp_path / "deep.png")
    assert (read_image(file) == colour).all() and (read_image(Image.open(file)) == colour).all()
    assert np.array_equal(read_mask(deep_png(np.dstack([DISC] * 3), file)), DISC)


def test_a_stack_is_refused_but_a_thumbnail_is_not(tmp_path):
    for name, second in {"stack.tif": GREY[::-1], "thumbnail.tif": GREY[::4, ::4]}.items():
        Image.fromarray(GREY).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(second)])
    assert np.array_equal(read_image(tmp_path / "thumbnail.tif")[..., 0], GREY)
    with pytest.raises(InputError, match=r"stack\.tif holds several pictures"):
        read_image(tmp_path / "stack.tif")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_is_past_a_limit_is_refused_before_it_is_read(tmp_path, lesions):
    (tmp_path / "vast.pgm").write_bytes(b"P5 13300 13300 255 ")
    for call in (
        lambda: read_image(tmp_path / "vast.pgm"),
        lambda: read_image(np.broadcast_to(np.uint8(0), (20_000, 20_000))),
        lambda: lesions.episodes(1, 10**9),
        lambda: fsslab.segmenter("copy-mask").fit(["absent.png"] * 501, ["absent.png"] * 501),
    ):
        with pytest.raises(InputError, match="the limit is"):
            call()


@pytest.mark.parametrize("seed", range(20))
def test_any_mask_survives_any_lossless_way_of_saving(seed):
    random = np.random.default_rng(seed)
    mask = random.random(random.integers(1, 40, 2)) < random.random()
    grey = Image.fromarray(mask.astype(np.uint8) * int(random.integers(1, 256)))
    picture = saved(grey.convert(random.choice(["L", "P", "RGB", "RGBA"])), str(random.choice(["PNG", "TIFF", "BMP"])))
    assert np.array_equal(read_mask(picture), mask)


@pytest.mark.parametrize("seed", range(20))
def test_any_classes_survive_as_numbers_colours_or_a_palette(seed):
    random = np.random.default_rng(seed)
    count = random.integers(3, 9)
    labels = random.permutation(np.arange(48) % count).reshape(6, 8).repeat(7, 0).repeat(7, 1).astype(np.uint8)
    colours = np.array([[255 * (n >> bit & 1) for bit in (2, 1, 0)] for n in range(count)], np.uint8)
    palette = Image.fromarray(labels)
    palette.putpalette([0, 0, 0, *random.integers(40, 256, 3 * count).tolist()])
    for picture in (Image.fromarray(labels), Image.fromarray(colours[labels]), palette):
        assert np.array_equal(read_label_maps([saved(picture, "PNG")])[0], labels)


def test_a_single_pixel_survives_shrinking():
    assert resize_mask((Y == 31) & (X == 41), (6, 8)).nonzero() == ([3], [4])
