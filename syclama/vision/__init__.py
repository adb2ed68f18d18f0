"""Images: decoding their files, and the encoders that turn them into embeddings. Each kind of encoder is one file.

Pillow is imported only where it is used, so that programs without images do not wait for it.
"""

from syclama.vision.encoder import ImageEncoder
from syclama.vision.kinds import KINDS, declare_encoder
from syclama.vision.tile import Tile

__all__ = ["KINDS", "ImageEncoder", "Tile", "declare_encoder"]
