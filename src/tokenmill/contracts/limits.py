"""The bounds on a request, for every way of making one. docs/python-api.md lists them."""

MAX_CHOICES = 128
"""The option `n`."""
MAX_BEAMS = 16
MAX_SEQUENCES = 1024
"""Prompts times `n`, in one request."""
MAX_REQUEST_TOKENS = 2**24
"""The tokens of all prompts times `n`, or of all inputs of an encoder, in one request."""
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**22
"""Scored tokens and their alternatives, over all choices. A stream counts only its prompts'."""
MAX_ECHOED_CHARACTERS = 2**26
"""What a reply repeats of its request, over all choices, or spells of its token ids."""
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 16384
MAX_MESSAGES = 8192
MAX_PROMPT_CHARACTERS = 16_000_000
MAX_UNBROKEN_CHARACTERS = 2**19
"""A run of white space, or a word that the tokenizer cannot take in sections."""
DEFAULT_IMAGE_TOKENS = 4096
MAX_IMAGES = 64
"""`media` has the bounds on one image."""
MAX_AUDIO_SECONDS = 4 * 3600
"""The length of a recording that is sent over HTTP."""
MAX_INPUTS = 8192
"""Texts to embed, rerank or classify, in one request."""
MAX_TOKEN_NUMBERS = 2**24
"""Tokens times the width of their rows, in one request for the outputs of each token."""
MAX_TOOLS = 512
MAX_GRAMMAR_CHARACTERS = 131_072
"""The size of one schema, regular expression, list of choices or grammar."""
MAX_NESTING = 100
"""Levels of JSON in any field. A level of `properties` in a schema takes two."""
MAX_BODY_BYTES = 32 * 2**20
"""The size of a request over HTTP."""
MAX_BODY_VALUES = 6_000_000
"""JSON values of any kind in such a body. This and the next two bound the memory of parsing it."""
MAX_BODY_STRINGS = 1_000_000
"""Keys count too."""
MAX_BODY_CONTAINERS = 250_000
"""Objects and arrays."""
