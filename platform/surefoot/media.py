"""What `step.log` takes besides numbers: text, images and histograms."""

import io
import json
import sys
from typing import Any, Literal

import numpy as np

Kind = Literal["text", "image", "histogram"]

MOST_CHARACTERS = 100_000
MOST_PIXELS = 1024  # of an image's longer side; a larger one is scaled down
_BINS = 64


def _numbers(values: Any) -> np.ndarray[Any, Any]:
    if hasattr(values, "detach"):  # a tensor, of a type that numpy may lack
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


class Image:
    """Pixels of shape (height, width), or with 1, 3 or 4 channels before or after those.

    Floats from 0 to 1 and bytes are shown as they are. Any other range is scaled to fit.
    """

    def __init__(self, pixels: Any) -> None:
        array = _numbers(pixels)
        if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (3, 4):
            array = array.transpose(1, 2, 0)
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[..., 0]
        if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))):
            raise ValueError(
                f"An Image has a height, a width and perhaps 1, 3 or 4 channels, not the shape "
                f"{list(array.shape)}. Join a batch into one, as torchvision's make_grid does."
            )
        if array.dtype != np.uint8:
            finite = array[np.isfinite(array)]
            low, high = float(finite.min(initial=0)), float(finite.max(initial=1))
            array = np.nan_to_num((array - low) / (high - low)).clip(0, 1) * 255
        self.pixels = array.round().astype(np.uint8)


class Histogram:
    """Of a tensor's or an array's finite values."""

    def __init__(self, values: Any) -> None:
        flat = _numbers(values).ravel()
        finite = flat[np.isfinite(flat)].astype(np.float64)
        counts, edges = np.histogram(finite, _BINS)
        self.summary = {
            "edges": edges.tolist(),
            "counts": counts.tolist(),
            "sum": float(finite.sum()),
            "sum_of_squares": float(np.minimum(np.square(finite).sum(), sys.float_info.max)),
            "not_finite": len(flat) - len(finite),
        }


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_media(value: Any) -> bool:
    drawn = _is_a(value, "PIL.Image", "Image") or _is_a(value, "matplotlib.figure", "Figure")
    return drawn or isinstance(value, str | Image | Histogram)


def split(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that should be numbers, and the media."""
    shown = {name: value for name, value in values.items() if is_media(value)}
    return {name: value for name, value in values.items() if name not in shown}, shown


def encode(value: Any) -> tuple[Kind, bytes]:
    """As UTF-8, PNG or JSON."""
    if isinstance(value, str):
        return "text", value[:MOST_CHARACTERS].encode(errors="replace")
    if isinstance(value, Histogram):
        return "histogram", json.dumps(value.summary).encode()
    from PIL import Image as pillow

    if isinstance(value, Image):
        picture = pillow.fromarray(value.pixels)
    elif isinstance(value, pillow.Image):
        picture = value.convert("RGBA" if value.has_transparency_data else "RGB")
    else:
        value.savefig(drawn := io.BytesIO(), format="png")
        picture = pillow.open(drawn)
    picture.thumbnail((MOST_PIXELS, MOST_PIXELS))
    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    return "image", png.getvalue()
