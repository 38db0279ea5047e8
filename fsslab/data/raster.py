"""Decoding an image file, a Pillow image or an array into its stored samples, without interpreting them."""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from fsslab.errors import InputError

Picture = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXEL_COUNT = 175_000_000
_GDAL_NODATA_TAG = 42113
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Raster:
    """The samples of one image, after its EXIF orientation is applied.

    Attributes:
        samples: A (height, width, channels) array in native byte order.
        name: The name of the image in error messages.
        palette: (entries, 4) RGBA bytes, if the samples are palette indices.
        may_have_alpha: Whether the format allows the last of two or four channels to be alpha.
        is_inverted: Whether the file displays 0 as white.
        is_lossy: Whether the file is JPEG-compressed.
        nodata: The value that a GeoTIFF declares for pixels without a measurement.
    """

    samples: np.ndarray
    name: str
    palette: np.ndarray | None = None
    may_have_alpha: bool = True
    is_inverted: bool = False
    is_lossy: bool = False
    nodata: float | None = None

    def split_alpha(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the colour channels with any palette applied, and the (height, width) channel that may be alpha."""
        samples = self.samples if self.palette is None else self.palette.take(self.samples[..., 0], axis=0)
        if self.may_have_alpha and samples.shape[2] in (2, 4):
            return samples[..., :-1], samples[..., -1]
        return samples, None


def read_raster(source: Picture, fallback_name: str = "An image") -> Raster:
    """Decode a path, a Pillow image or a (height, width[, channels]) array. It is thread-safe.

    Args:
        source: The image.
        fallback_name: The name in error messages, if ``source`` is not a path.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else fallback_name
    try:
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as stream:
                return _decode_stream(stream, name)
        if not isinstance(source, Image.Image):
            return _wrap_array(np.asarray(source), name)
        unread_stream = _get_unread_stream(source)
        return _decode_stream(unread_stream, name) if unread_stream else _convert_pillow_image(source, name)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"There is no file {name}. Check the path.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: its format is not supported. Convert it to PNG or TIFF.") from error
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the decoders raise many unrelated types for a corrupt file
        raise InputError(f"Cannot read {name}: {error}. Replace or remove it.") from error


def _wrap_array(array: np.ndarray, name: str) -> Raster:
    samples = array[..., None] if array.ndim == 2 else array
    if samples.ndim != 3 or samples.shape[2] > 4 or not samples.size or array.dtype.kind not in "buif":
        raise InputError(
            f"An array of shape {array.shape} and type {array.dtype} is no picture. Pass a path, a Pillow "
            "image or a height × width (× channel) array of numbers, and several of them as a list."
        )
    _require_pixel_count(samples.shape[0] * samples.shape[1], name)
    return Raster(samples.astype(samples.dtype.newbyteorder("="), copy=False), name)


def _get_unread_stream(image: Image.Image) -> IO[bytes] | None:
    """Return the file of an opened but unloaded single image. Decoding it directly keeps all bits of every band."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.decoderconfig:
        return None
    return None if getattr(image, "is_animated", False) else getattr(image, "fp", None)


def _decode_stream(stream: IO[bytes], name: str) -> Raster:
    stream.seek(0)
    if stream.read(4) in _TIFF_SIGNATURES and (raster := _decode_tiff(stream, name)):
        return raster
    image = Image.open(stream)
    _require_pixel_count(image.width * image.height, name)
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        raise _create_stack_error(name)
    if image.format == "PNG" and image.tile[0].args in ("LA;16B", "RGB;16B", "RGBA;16B"):  # Pillow keeps only 8 bits
        from imagecodecs import png_decode

        stream.seek(0)
        samples = png_decode(stream.read())
        return Raster(_apply_orientation(samples, _get_orientation(image)), name)
    return _convert_pillow_image(image, name)


def _convert_pillow_image(image: Image.Image, name: str) -> Raster:
    _require_pixel_count(image.width * image.height, name)
    image.load()
    is_lossy = image.format in ("JPEG", "MPO") or "jfif" in image.info or image.info.get("compression") == "jpeg"
    orientation = _get_orientation(image)
    photometric = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
    is_inverted = photometric == 0 and image.mode in ("1", "L")
    palette = None
    if image.mode == "P":
        palette = _get_palette(image)
    elif not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else image.mode if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    samples = _wrap_array(np.asarray(image), name).samples
    if image.mode == "1":
        samples = samples * np.uint8(255)
    if is_inverted:  # Pillow has applied the inversion
        samples = ~samples
    return Raster(_apply_orientation(samples, orientation), name, palette, is_inverted=is_inverted, is_lossy=is_lossy)


def _get_palette(image: Image.Image) -> np.ndarray:
    """Return the RGBA bytes of all 256 indices of a palette image."""
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    return np.asarray(swatch.convert("RGBA"))[0]


def _get_orientation(image: Image.Image) -> Any:
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error, Warning):  # corrupt EXIF data
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _apply_orientation(samples: np.ndarray, orientation: Any) -> np.ndarray:
    """Return a view of ``samples`` for an EXIF ``orientation`` of 2 to 8. Any other value changes nothing."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return samples[:, ::-1] if orientation in (2, 3, 6, 7) else samples


def _decode_tiff(stream: IO[bytes], name: str) -> Raster | None:
    """Return ``None`` if the samples need a colour conversion, such as from CMYK, which Pillow provides."""
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

    stream.seek(0)
    with TiffFile(stream, name="image.tif") as file:
        series = file.series[0]
        page: Any = series.keyframe
        _require_pixel_count(page.imagelength * page.imagewidth, name)
        band_axes = [index for index, axis in enumerate(series.axes) if axis not in "YX"]
        is_stack = any(series.axes[index] not in "SC" and series.shape[index] > 1 for index in band_axes)
        if is_stack or any(other.keyframe.shape == page.shape for other in file.series[1:]):
            raise _create_stack_error(name)
        is_direct = page.photometric <= PHOTOMETRIC.PALETTE and page.bitspersample not in (2, 4)
        if not is_direct or (EXTRASAMPLE.ASSOCALPHA in page.extrasamples and page.shape[2:] == (4,)):
            return None
        samples = np.moveaxis(series.asarray(), band_axes, range(-len(band_axes), 0))
        samples = samples.reshape(page.imagelength, page.imagewidth, -1)
        if samples.dtype.kind not in "buif":
            raise InputError(f"{name} has samples of type {samples.dtype}. Save it with real numbers.")
        raster = Raster(
            _apply_orientation(samples, page.tags.valueof("Orientation")),
            name,
            may_have_alpha=any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples),
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_lossy=page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG),
            nodata=page.nodata if _GDAL_NODATA_TAG in page.tags else None,
        )
        if page.photometric == PHOTOMETRIC.PALETTE:
            colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            palette = np.pad(colours, ((0, 0), (0, 1)), constant_values=255).astype(np.uint8)
            return replace(raster, samples=raster.samples[..., :1] + np.uint8(0), palette=palette, may_have_alpha=True)
    return replace(raster, samples=raster.samples * np.uint8(255)) if samples.dtype == bool else raster


def _require_pixel_count(pixel_count: int, name: str) -> None:
    if pixel_count > MAX_PIXEL_COUNT:
        raise InputError(f"{name} has {pixel_count:,} pixels, and the limit is {MAX_PIXEL_COUNT:,}. Split it up.")


def _create_stack_error(name: str) -> InputError:
    return InputError(f"{name} holds several pictures, so it is unclear which is meant. Save each in its own file.")
