"""Whisper, with windows of two seconds."""

import transformers
from tokenizers import Tokenizer

from tests.support.tiny_models import Known

_CONTROLS = (
    *("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm"),
    *("startofprev", "nospeech", "notimestamps"),
)
_IDS = {name: 400 + index for index, name in enumerate(_CONTROLS)}
_ROWS = 100
_ENDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), _IDS["endoftext"])
_TOKENS = _ENDS | {
    "decoder_start_token_id": _IDS["startoftranscript"],
    "suppress_tokens": [0, 1, 2, *range(100, 200), *list(_IDS.values())[1:-1]],
    "begin_suppress_tokens": [],
}


class _Whisper(Known):
    def make(self, folder, **saving):
        path = str(super().make(folder, **saving) / "tokenizer.json")
        tokenizer = Tokenizer.from_file(path)
        tokenizer.add_tokens([f"filler{n}" for n in range(400 - tokenizer.get_vocab_size())])
        tokenizer.add_special_tokens([f"<|{name}|>" for name in _CONTROLS])
        tokenizer.save(path)
        transformers.GenerationConfig(
            **_TOKENS,
            is_multilingual=True,
            lang_to_id={f"<|{code}|>": _IDS[code] for code in ("en", "de")},
            task_to_id={task: _IDS[task] for task in ("transcribe", "translate")},
            no_timestamps_token_id=_IDS["notimestamps"],
            prev_sot_token_id=_IDS["startofprev"],
            max_initial_timestamp_index=50,
            max_length=self.settings["max_target_positions"],
        ).save_pretrained(folder)
        bins = self.settings["num_mel_bins"]
        transformers.WhisperFeatureExtractor(bins, chunk_length=2).save_pretrained(folder)
        return folder


_SIZES = {
    "vocab_size": 400 + len(_CONTROLS) + _ROWS + 1,
    "d_model": 96,
    "num_mel_bins": 128,
    "max_source_positions": _ROWS,
    "max_target_positions": 48,
    "encoder_layers": 3,
    "encoder_attention_heads": 3,
    "encoder_ffn_dim": 80,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 112,
}

ENTRIES = {"whisper": _Whisper("whisper", _SIZES | _TOKENS, "SpeechSeq2Seq", full_size=True)}
