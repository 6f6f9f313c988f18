"""What a model's generation config forbids, favours or forces, in the terms of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TokenRules:
    """The fields have the names and meanings of transformers' `GenerationConfig`.

    Lengths count the decoder's tokens: a prompt, but not an encoder's source.
    """

    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """Added to a sequence's last token where the others have just come. Minus infinity bans it."""
    begin_suppress_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    encoder_repetition_penalty: float = 1.0
    end_tokens: tuple[int, ...] = ()
    """The tokens that `min_length` and `min_new_tokens` hold back."""
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_tokens: tuple[int, ...] = ()
    forced_eos_tokens: tuple[int, ...] = ()
