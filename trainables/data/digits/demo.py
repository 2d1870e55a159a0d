"""Two digit domains that need no download: `fonts` and `handwriting`."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trainables.data.digits.array_cache import LabeledImages, load_array_domain
from trainables.data.domain import Domain, build_domain_from_arrays

FONT_NAMES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSansMono-Oblique"),
    *("DejaVuSerif", "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralItalic", "cmr10", "cmss10", "cmtt10"),
)
VARIANT_COUNT = 15  # images per digit and font


def generate_fonts_domain(_data_directory: Path) -> Domain:
    directory = _find_package_directory("matplotlib") / "mpl-data" / "fonts" / "ttf"
    return load_array_domain("fonts", _render_digits, [directory / f"{name}.ttf" for name in FONT_NAMES])


def _render_digits(*font_paths: Path) -> LabeledImages:
    """Render digits in each font, with a random stroke width, rotation, width and horizontal offset."""
    rng = np.random.default_rng(0)
    images, labels = [], []
    for path in font_paths:
        font = ImageFont.truetype(str(path), 40)
        for digit in range(10):
            glyphs = [_render_glyph(font, digit, stroke_width) for stroke_width in (1, 2, 3)]
            for _ in range(VARIANT_COUNT):
                glyph = glyphs[rng.integers(3)].rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
                width, offset = int(rng.integers(18, 27)), int(rng.integers(-2, 3))
                canvas = Image.new("L", (32, 32))
                canvas.paste(glyph.crop(glyph.getbbox()).resize((width, 32)), ((32 - width) // 2 + offset, 0))
                images.append(np.asarray(canvas.reduce(2)))
                labels.append(digit)
    return np.stack(images), np.array(labels)


def _render_glyph(font: ImageFont.FreeTypeFont, digit: int, stroke_width: int) -> Image.Image:
    canvas = Image.new("L", (64, 64))
    ImageDraw.Draw(canvas).text((32, 32), str(digit), 255, font, anchor="mm", stroke_width=stroke_width)
    return canvas


def load_handwriting_domain(_data_directory: Path) -> Domain:
    """Load the 1,797 8×8 digits of Alpaydin and Kaynak (1998) that are included in scikit-learn."""
    path = _find_package_directory("sklearn") / "datasets" / "data" / "digits.csv.gz"
    rows = np.loadtxt(path, np.int64, delimiter=",")  # 64 pixels from 0 to 16, and the label
    images = (rows[:, :-1].reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8)
    return build_domain_from_arrays("handwriting", images, rows[:, -1])


def _find_package_directory(name: str) -> Path:
    """Locate a package without importing it, which takes up to a second."""
    if (spec := find_spec(name)) is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return Path(spec.origin).parent
