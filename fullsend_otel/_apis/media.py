"""The most tokens that the images, files and stored items in a request are taken to be.

Their bytes say little. Each API spells them its own way and gateways mix the spellings, so a block
is known by the words in its type or key.
"""

from __future__ import annotations

import base64
import io
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from fullsend_otel._core.fields import Json, label, table

IMAGE_TOKENS = 12_000
PAGE_TOKENS = 5000
# For a file that is only named, or whose pages cannot be counted.
FILE_TOKENS = 40_000
STORED_ITEM_TOKENS = 5000
# Sound is 32 tokens a second and video about 300, so this covers all but the lowest bit rates.
_RECORDING_BYTES_PER_TOKEN = 20
_LEAST_RECORDING_TOKENS = 4000
# This model charges for an image in many more of its cheap tokens.
_SMALL_MODEL = "gpt-4o-mini"
_SMALL_MODELS_IMAGE_TOKENS = 50_000

_KIND = re.compile(
    r"(input_|computer_)?(image|screenshot|document|file|audio|video)(_url)?|(inline|file)_?[dD]ata"
)
_WORDS = (b"image", b"screenshot", b'"document', b'file"', b"audio", b"video", b'ata":{')
# What a tool declares, is called with or returns as JSON is only text, whatever its keys are.
_TEXT_KEYS = {"input_schema", "inputSchema", "parameters", "parametersJsonSchema", "input", "args"}
_TEXT_KEYS |= {"json", "response"}
_SOURCE_KEYS = re.compile(r"data|bytes|ur[il]|\w+_(data|ur[il]|id)|file(Uri|Id)")
_FORMAT_KEYS = re.compile(r"format|(mime|media)_?[tT]ype")
_TEXT_FORMATS = re.compile(r"text/|json|\b(txt|md|csv|html)\b")


class Media(NamedTuple):
    """An image, file, recording or stored item in a request, and its allowance of tokens."""

    block: Json
    tokens: int
    # Nothing in the request shows its size.
    is_guess: bool = False
    # How much of it may be charged at the rate for sound.
    sound_part: float = 0.0


def media_in(part: object, encoded: bytes, model: str) -> Iterator[Media]:
    """Yield the media in one part of a request.

    `encoded` is that part as JSON. It shows quickly that most parts have none.
    """
    if table(part).keys() - {"type", "status"} == {"id"}:  # the server puts its own item there
        yield Media(table(part), STORED_ITEM_TOKENS, is_guess=True)
    elif any(word in encoded for word in _WORDS):
        yield from _search(part, model)


def _search(value: object, model: str) -> Iterator[Media]:
    block = table(value)
    kinds = [label(block.get("type")), *(key for key in block if type(block[key]) is dict)]
    kind = next(filter(_KIND.fullmatch, kinds), "")
    texts = dict(_texts(block)) if kind else {}
    if sources := [text for key, text in texts.items() if _SOURCE_KEYS.fullmatch(key)]:
        source = max(sources, key=len)
        named = [text for key, text in texts.items() if _FORMAT_KEYS.fullmatch(key)]
        header = source[:100].partition(",")[0] if source.startswith("data:") else ""
        is_inline = header or source in (texts.get("data"), texts.get("bytes"))
        data = source.removeprefix(f"{header},") if is_inline or len(source) > 2000 else ""
        yield _sized(block, " ".join([kind, header, *named]).lower(), data, model)
        return
    children = enumerate(value) if type(value) is list else block.items()
    for key, item in children:
        if key not in _TEXT_KEYS and type(item) in (dict, list):
            yield from _search(item, model)


def _texts(block: Json) -> Iterator[tuple[str, str]]:
    for key, value in block.items():
        if type(value) is str:
            yield key, value
        else:
            yield from _texts(table(value))


def _sized(block: Json, about: str, data: str, model: str) -> Media:
    """Return a block with its allowance of tokens.

    `about` has the words that tell its kind and format. `data` is its content, if that is inline.
    """
    is_recording = "audio" in about or "video" in about
    if "audio" in about:
        sound = 1.0
    elif "video" in about and "gemini" in model:
        sound = 0.125  # Only Gemini hears a video's sound, which is a small part of its tokens.
    else:
        sound = 0.0
    if "image" in about or "screenshot" in about:
        return Media(block, _SMALL_MODELS_IMAGE_TOKENS if _SMALL_MODEL in model else IMAGE_TOKENS)
    if data and is_recording:
        tokens = _LEAST_RECORDING_TOKENS + len(data) // _RECORDING_BYTES_PER_TOKEN
        return Media(block, tokens, sound_part=sound)
    if data and _TEXT_FORMATS.search(about):
        return Media(block, len(data.encode()) + PAGE_TOKENS // 5)
    if data.startswith("JVBER") and (pages := _pages(data)):
        return Media(block, pages * PAGE_TOKENS)
    return Media(block, FILE_TOKENS, is_guess=True, sound_part=sound)


def _pages(pdf_in_base64: str) -> int:
    """Return the number of pages in a PDF, or 0 if it cannot be read."""
    from pypdf import PdfReader

    # Otherwise its remarks on a damaged file, which can quote it, go to stderr.
    logger = logging.getLogger("pypdf")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    try:
        return len(PdfReader(io.BytesIO(base64.b64decode(pdf_in_base64))).pages)
    except Exception:  # it has many kinds of error for a damaged or locked file
        return 0
