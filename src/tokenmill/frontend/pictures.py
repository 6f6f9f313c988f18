"""Puts the images of a conversation into its prompt."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.prompt import Attachment, Prompt
from tokenmill.frontend.encoder_inputs import placeholder_tokens, source_prompt
from tokenmill.media.decoding import decoded_image
from tokenmill.media.tiling import Cut, Tile
from tokenmill.media.urls import ImageError, read_url
from tokenmill.text.messages import PlacedImage
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pictures:
    cut: Cut
    tokenizer: Tokenizer
    allowed_hosts: Collection[str]
    token: int | None
    """The placeholder token that the template writes once for each image."""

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
        attachments = []
        for token in tokens:
            if token != self.token:
                expanded.append(token)
                continue
            if window is not None and len(expanded) > window:
                raise ContextLengthError(len(expanded), window, ("messages",), at_least=True)
            for piece in self._pieces(next(unread)):
                if isinstance(piece, str):
                    expanded += self.tokenizer.encode(piece, add_special_tokens=False)
                else:
                    attachments.append(Attachment(piece.encoder_input, len(expanded)))
                    expanded += placeholder_tokens(piece.encoder_input, piece.content)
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

    def _pieces(self, placed: PlacedImage) -> list[str | Tile]:
        path, image = placed
        try:
            with decoded_image(read_url(image.url, self.allowed_hosts)) as picture:
                return self.cut(picture, image.is_coarse)
        except ImageError as error:
            raise BadRequestError.at(path, f" {error}.") from None
