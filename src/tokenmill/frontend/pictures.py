"""Puts the images of a conversation into its prompt."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, ContextLengthError, FieldPath
from tokenmill.contracts.pictures import KEPT_PICTURE_BYTES, Cut, Piece, Tile
from tokenmill.contracts.prompt import Attachment, Prompt
from tokenmill.frontend.encoder_inputs import placeholder_tokens, source_prompt
from tokenmill.ir.plan import ImageInput
from tokenmill.media.decoding import decoded_image
from tokenmill.media.urls import ImageError, read_url
from tokenmill.system.bounded_cache import BoundedCache
from tokenmill.text.messages import PlacedImage
from tokenmill.text.tokenizer import Tokenizer

# Marks an image's place for a model without an image token. It is random, so no message has it.
_OWN_PLACEHOLDER = f"<{secrets.token_hex(16)}>"


class _Picture(NamedTuple):
    """`before` and `after` are tokenized with the adjacent text, as transformers does."""

    before: str
    prompt: Prompt
    after: str


@dataclass(frozen=True)
class Pictures:
    cut: Cut
    tokenizer: Tokenizer
    allowed_hosts: Collection[str]
    images: ImageInput | None
    """None for a model that takes a picture as its source, and has no chat."""
    _kept: BoundedCache[_Picture] = field(
        default_factory=partial(BoundedCache, KEPT_PICTURE_BYTES), init=False
    )
    """Recent pictures as prompts of their own, since each turn of a chat sends them all again."""

    @property
    def row_token(self) -> int:
        return (self.images and (self.images.row_token or self.images.token)) or 0

    @property
    def placeholder(self) -> str:
        if self.images is None or self.images.token is None:
            return _OWN_PLACEHOLDER
        spelling: str = self.tokenizer.backend.id_to_token(self.images.token) or _OWN_PLACEHOLDER
        return spelling

    @property
    def marker(self) -> str:
        return "" if self.images is None else self.images.marker.format(self.placeholder)

    def attach(
        self,
        rendered: str,
        encode: Callable[[str], list[int]],
        images: Sequence[PlacedImage],
        window: int | None,
        cache_salt: str | None,
    ) -> Prompt:
        """The prompt for a chat template's text, which `encode` tokenizes.

        A picture is decoded only once for each `cache_salt`. With None, nothing is kept.
        Without a `window` to bound their pixels, the prompt is only for counting, and holds none.
        """
        if len(images) > limits.MAX_IMAGES:
            problem = f" has {len(images)} images; the limit is {limits.MAX_IMAGES}."
            raise BadRequestError.at("messages", problem)
        texts = rendered.split(self.placeholder)
        _require_places(len(texts) - 1, len(images))
        pictures: list[Prompt] = []
        used: set[Hashable] = set()
        for index, placed in enumerate(images):
            if window is not None and (rows := sum(len(own.tokens) for own in pictures)) > window:
                raise ContextLengthError(rows, window, ("messages",), at_least=True)
            before, picture, after = self._picture_of(placed, cache_salt, used)
            texts[index : index + 2] = texts[index] + before, after + texts[index + 1]
            pictures.append(Prompt(picture.tokens) if window is None else picture)

        tokens, *others = self._tokenized(texts, encode)
        _require_places(len(others), len(images))
        attachments: list[Attachment] = []
        for own, following in zip(pictures, others, strict=True):
            attachments += (replace(one, start=len(tokens) + one.start) for one in own.attachments)
            tokens += [*own.tokens, *following]
        return Prompt(tokens, attachments)

    def as_source(self, images: Sequence[PlacedImage], start_tokens: Sequence[int]) -> Prompt:
        if len(images) != 1:
            raise BadRequestError(
                f"This model describes one image, but the conversation has {len(images)}.",
                "messages",
            )
        path, image = images[0]
        with _naming(path):
            (tile,) = self._pieces(read_url(image.url, self.allowed_hosts), image.is_coarse)
        assert isinstance(tile, Tile)
        return source_prompt(tile.encoder_input, tile.content, start_tokens)

    def _tokenized(self, texts: list[str], encode: Callable[[str], list[int]]) -> list[list[int]]:
        """The tokens of the texts between the placeholders."""
        if self.images is None or self.images.token is None:
            return list(map(encode, texts))
        tokens = encode(self.placeholder.join(texts))
        places = [place for place, token in enumerate(tokens) if token == self.images.token]
        return [tokens[start + 1 : stop] for start, stop in pairwise([-1, *places, len(tokens)])]

    def _picture_of(
        self, placed: PlacedImage, cache_salt: str | None, used: set[Hashable]
    ) -> _Picture:
        """`used` collects the keys of the conversation's pictures."""
        path, image = placed
        with _naming(path):
            data = read_url(image.url, self.allowed_hosts)
            key = (cache_salt, image.is_coarse, hashlib.sha256(data).digest())
            used.add(key)
            if (kept := self._kept.get(key)) is not None:
                return kept
            pieces = self._pieces(data, image.is_coarse)
        before, after = (end if isinstance(end, str) else "" for end in (pieces[0], pieces[-1]))
        inner = pieces[bool(before) : len(pieces) - bool(after)]
        picture = _Picture(before, self._as_prompt(inner), after)
        if cache_salt is not None:
            contents = {piece.content for piece in pieces if isinstance(piece, Tile)}
            self._kept.put(key, picture, sum(map(len, contents)), spared=used)
        return picture

    def _as_prompt(self, pieces: Sequence[Piece]) -> Prompt:
        tokens: list[int] = []
        attachments: list[Attachment] = []
        placeholders: dict[bytes, list[int]] = {}
        for piece in pieces:
            if isinstance(piece, str):
                tokens += self.tokenizer.encode(piece, add_special_tokens=False)
            elif isinstance(piece, int):
                tokens.append(piece)
            else:
                encoder_input, content, rows = piece.encoder_input, piece.content, piece.rows
                if content not in placeholders:
                    placeholders[content] = placeholder_tokens(encoder_input, content)
                attachments.append(Attachment(encoder_input, len(tokens), rows, piece.grid))
                own = placeholders[content]
                tokens += own if rows is None else own[rows.start : rows.stop]
        return Prompt(tokens, attachments)

    def _pieces(self, data: bytes, is_coarse: bool) -> list[Piece]:
        with decoded_image(data) as picture:
            return self.cut(picture, is_coarse)


def _require_places(places: int, images: int) -> None:
    if places != images:
        raise BadRequestError(
            f"The conversation has {images} images, but the model's chat template "
            f"makes places for {places}. Send images in user messages.",
            "messages",
        )


@contextlib.contextmanager
def _naming(path: FieldPath) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise BadRequestError.at(path, f" {error}.") from None
