"""Puts the images of a conversation into its prompt."""

import contextlib
import hashlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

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


@dataclass(frozen=True)
class Pictures:
    cut: Cut
    tokenizer: Tokenizer
    allowed_hosts: Collection[str]
    images: ImageInput | None
    """None for a model that takes a picture as its source, and has no chat."""
    _kept: BoundedCache[Prompt] = field(
        default_factory=partial(BoundedCache, KEPT_PICTURE_BYTES), init=False
    )
    """Recent pictures as prompts of their own, since each turn of a chat sends them all again."""

    @property
    def token(self) -> int | None:
        return None if self.images is None else self.images.token

    @property
    def row_token(self) -> int:
        return (self.images and (self.images.row_token or self.images.token)) or 0

    @property
    def placeholder(self) -> str:
        return "" if self.images is None else self.tokenizer.backend.id_to_token(self.images.token)

    @property
    def marker(self) -> str:
        return "" if self.images is None else self.images.marker.format(self.placeholder)

    def with_margins(self, rendered: str) -> str:
        """The chat template's text, with what the processor adds around each placeholder."""
        if self.images is None or not (margin := self.images.margin):
            return rendered
        return rendered.replace(self.placeholder, f"{margin}{self.placeholder}{margin}")

    def attach(
        self,
        tokens: Sequence[int],
        images: Sequence[PlacedImage],
        window: int | None,
        cache_salt: str | None,
    ) -> Prompt:
        """A picture is decoded only once for each `cache_salt`. With None, nothing is kept."""
        if len(images) > limits.MAX_IMAGES:
            problem = f" has {len(images)} images; the limit is {limits.MAX_IMAGES}."
            raise BadRequestError.at("messages", problem)
        if (places := tokens.count(self.token)) != len(images):
            raise BadRequestError(
                f"The conversation has {len(images)} images, but the model's chat template "
                f"makes places for {places}. Send images in user messages.",
                "messages",
            )
        unread = iter(images)
        expanded: list[int] = []
        attachments: list[Attachment] = []
        used: set[Hashable] = set()
        for token in tokens:
            if token != self.token:
                expanded.append(token)
                continue
            if window is not None and len(expanded) > window:
                raise ContextLengthError(len(expanded), window, ("messages",), at_least=True)
            own = self._prompt_of(next(unread), cache_salt, used)
            attachments += (
                replace(one, start=len(expanded) + one.start) for one in own.attachments
            )
            expanded += own.tokens
        return Prompt(expanded, attachments)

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

    def _prompt_of(
        self, placed: PlacedImage, cache_salt: str | None, used: set[Hashable]
    ) -> Prompt:
        """`used` collects the keys of the conversation's pictures."""
        path, image = placed
        with _naming(path):
            data = read_url(image.url, self.allowed_hosts)
            key = (cache_salt, image.is_coarse, hashlib.sha256(data).digest())
            used.add(key)
            if (kept := self._kept.get(key)) is not None:
                return kept
            pieces = self._pieces(data, image.is_coarse)
        prompt = self._as_prompt(pieces)
        if cache_salt is not None:
            contents = {piece.content for piece in pieces if isinstance(piece, Tile)}
            self._kept.put(key, prompt, sum(map(len, contents)), spared=used)
        return prompt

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


@contextlib.contextmanager
def _naming(path: FieldPath) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise BadRequestError.at(path, f" {error}.") from None
