"""Speech from espeak-ng, with its known text."""

import io
import re
import subprocess
import wave

import numpy as np

RATE = 22_050
_WHO = (
    *("The old teacher", "My younger brother", "A careful driver", "Our new neighbor"),
    *("The tired doctor", "Her best friend", "A famous writer", "The little girl"),
)
_DID = (
    *("opened the kitchen window", "found a letter under the table", "bought some fresh bread"),
    *("walked along the river", "painted the garden wall", "waited for the last train"),
    *("read a story about the ocean", "carried the heavy boxes upstairs", "called the police"),
)
_WHEN = (
    *("early in the morning", "before the rain started", "after a long day at work"),
    *("on a cold winter evening", "while everyone was sleeping", "during the summer holiday"),
    "because there was nothing else to do",
)


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    """Samples of 16 bits, at `RATE`."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(output)) as file:
        return np.frombuffer(file.readframes(len(output)), np.int16)


def story(seconds: float) -> tuple[str, np.ndarray]:
    """A text of sentences that all differ, and about so many seconds of it."""
    count = max(1, round(seconds / 4.1))
    text = " ".join(
        f"{_WHO[n % len(_WHO)]} {_DID[n % len(_DID)]} {_WHEN[n % len(_WHEN)]}."
        for n in range(count)
    )
    return text, spoken(text)


def as_wav(samples: np.ndarray, rate: int = RATE) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return content.getvalue()


def word_errors(expected: str, found: str) -> int:
    """The fewest words to replace, add or remove, whatever their case and punctuation."""
    wanted, given = (re.findall(r"[\w']+", text.lower()) for text in (expected, found))
    row = list(range(len(given) + 1))
    for word in wanted:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(given):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (word != other)))
    return row[-1]
