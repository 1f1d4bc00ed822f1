"""How the HTML pages are written.

A page is a Jinja template in the folder ``templates``. It has to open offline as a single file, so
its images are embedded in it as data URIs.
"""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from PIL import Image

from ckb_lightning.storage.files import atomic_write

#: A thumbnail's longer side has at most this many pixels.
_THUMBNAIL_SIZE = 224
#: The JPEG quality of a thumbnail, on Pillow's scale.
_THUMBNAIL_QUALITY = 85


def render_page(template_name: str, path: Path, **variables: object) -> None:
    """Fill in a template and write it to ``path``. Text in the variables is escaped as HTML."""
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    html = environment.get_template(template_name).render(variables)

    with atomic_write(path) as temporary:
        # A file name with invalid bytes has no UTF-8 form, and is written with escapes.
        temporary.write_text(html, encoding="utf-8", errors="backslashreplace")


def thumbnail_uri(image: Image.Image) -> str:
    """Shrink an image in place, and return it as the data URI of a JPEG."""
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_THUMBNAIL_QUALITY)
    return image_uri(buffer.getvalue(), image_format="jpeg")


def image_uri(content: bytes, image_format: str) -> str:
    """Return the data URI of an image file's content. The format is such as "png" or "jpeg"."""
    encoded = base64.b64encode(content).decode()
    return f"data:image/{image_format};base64,{encoded}"
