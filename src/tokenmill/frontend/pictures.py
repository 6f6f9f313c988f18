"""Puts the images of a conversation into its prompt."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.pictures import Cut, Piece, Tile
from tokenmill.contracts.prompt import Attachment, Prompt
from tokenmill.frontend.encoder_inputs import placeholder_tokens, source_prompt
from tokenmill.ir.plan import ImageInput
from tokenmill.media.decoding import decoded_image
from tokenmill.media.urls import ImageError, read_url
from tokenmill.text.messages import PlacedImage
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pictures:
    cut: Cut
    tokenizer: Tokenizer
    allowed_hosts: Collection[str]
    images: ImageInput | None
    """None for a model that takes a picture as its source, and has no chat."""

    @property
    def token(self) -> int | None:
        return None if self.images is None else self.images.token

    @property
    def row_token(self) -> int:
        return (self.images and (self.images.row_token or self.images.token)) or 0

    def with_margins(self, rendered: str) -> str:
        """The chat template's text, with what the processor adds around each placeholder."""
        if self.images is None or not (margin := self.images.margin):
            return rendered
        placeholder = self.tokenizer.backend.id_to_token(self.images.token)
        return rendered.replace(placeholder, f"{margin}{placeholder}{margin}")

    def attach(
        self, tokens: Sequence[int], images: Sequence[PlacedImage], window: int | None
    ) -> Prompt:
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
        for token in tokens:
            if token != self.token:
                expanded.append(token)
                continue
            if window is not None and len(expanded) > window:
                raise ContextLengthError(len(expanded), window, ("messages",), at_least=True)
            self._append(self._pieces(next(unread)), expanded, attachments)
        return Prompt(expanded, attachments)

    def as_source(self, images: Sequence[PlacedImage], start_tokens: Sequence[int]) -> Prompt:
        if len(images) != 1:
            raise BadRequestError(
                f"This model describes one image, but the conversation has {len(images)}.",
                "messages",
            )
        (tile,) = self._pieces(images[0])
        assert isinstance(tile, Tile)
        return source_prompt(tile.encoder_input, tile.content, start_tokens)

    def _append(
        self, pieces: Sequence[Piece], tokens: list[int], attachments: list[Attachment]
    ) -> None:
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

    def _pieces(self, placed: PlacedImage) -> list[Piece]:
        path, image = placed
        try:
            with decoded_image(read_url(image.url, self.allowed_hosts)) as picture:
                return self.cut(picture, image.is_coarse)
        except ImageError as error:
            raise BadRequestError.at(path, f" {error}.") from None
