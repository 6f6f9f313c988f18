"""libtokenmill through ctypes. An editable install builds it beside the extension."""

import ctypes as c
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
STATUSES = (
    *("OK", "BAD_ARGUMENT", "CANNOT_READ", "BAD_PACKAGE", "LATER_VERSION", "OUT_OF_MEMORY"),
    *("CONTEXT_FULL", "FAILED"),
)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Options(c.Structure):
    _fields_ = (
        *_fields(c.c_int32, "threads context_tokens chunk_tokens memory_limit_mib"),
        ("instruction_set", c.c_char_p),
    )


class Sampling(c.Structure):
    _fields_ = (
        ("seed", c.c_uint64),
        *_fields(c.c_float, "temperature top_p min_p typical_p"),
        ("top_k", c.c_int32),
        *_fields(c.c_float, "repetition_penalty frequency_penalty presence_penalty"),
        *_fields(c.c_int32, "repeat_last_n bias_count"),
        ("bias_tokens", c.POINTER(c.c_int32)),
        ("bias_values", c.POINTER(c.c_float)),
    )


class Info(c.Structure):
    _fields_ = (
        ("sampling", Sampling),
        ("memory_bytes", c.c_uint64),
        *_fields(c.c_int32, "vocabulary_size context_tokens embedding_size shards threads"),
        ("instruction_set", c.c_char_p),
    )


class LibraryError(Exception):
    """Its text begins with the status."""


def build_folder():
    """Where the editable install for this version of Python was built."""
    built = next(ROOT.glob(f"build/editable-*/_native{EXTENSION_SUFFIXES[0]}"), None)
    assert built, "The C library is not built. Run `make setup`."
    return built.parent


@cache
def library():
    loaded = c.CDLL(build_folder() / "native" / "library" / "libtokenmill.so")
    loaded.tokenmill_last_error.restype = c.c_char_p
    loaded.tokenmill_get_info.restype = c.POINTER(Info)
    return loaded


def call(name, *arguments):
    if status := getattr(library(), f"tokenmill_{name}")(*arguments):
        raise LibraryError(f"{STATUSES[status]}: {library().tokenmill_last_error().decode()}")


def token_list(tokens):
    return (c.c_int32 * len(tokens))(*tokens), c.c_size_t(len(tokens))


class Model:
    def __init__(self, source, **options):
        """`source` is a folder, or the bytes of a model.bin whose shards are still to come."""
        self.handle = c.c_void_p()
        rest = c.byref(Options(**{"threads": 1, **options})), c.byref(self.handle)
        if isinstance(source, bytes):
            call("begin_open", source, c.c_size_t(len(source)), *rest)
        else:
            call("open", str(source).encode(), *rest)
        self.info = library().tokenmill_get_info(self.handle).contents

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        library().tokenmill_close(self.handle)

    def write_shard(self, index, content):
        memory, size = c.c_void_p(), c.c_size_t()
        call("shard_memory", self.handle, index, c.byref(memory), c.byref(size))
        assert size.value == len(content)
        c.memmove(memory, content, len(content))
        call("commit_shard", self.handle, index)

    def feed(self, tokens):
        """Returns the logits."""
        call("feed", self.handle, *token_list(tokens))
        logits = c.POINTER(c.c_float)()
        call("logits", self.handle, c.byref(logits))
        return np.array(logits[: self.info.vocabulary_size], np.float32)

    def sampling(self, logit_bias=(), **options):
        sampling = Sampling.from_buffer_copy(self.info.sampling)
        for name, value in options.items():
            assert hasattr(sampling, name)
            setattr(sampling, name, value)
        if logit_bias:
            sampling.bias_count = len(logit_bias)
            sampling.bias_tokens = token_list(list(logit_bias))[0]
            sampling.bias_values = (c.c_float * len(logit_bias))(*logit_bias.values())
        return sampling

    def sample(self, **options):
        token = c.c_int32()
        call("sample", self.handle, c.byref(self.sampling(**options)), c.byref(token))
        return token.value

    def generate(self, prompt, count, **options):
        self.feed(prompt[self.keep_prefix(prompt) :])
        reply = []
        for _ in range(count):
            reply.append(self.sample(**options))
            self.feed(reply[-1:])
        return reply

    def keep_prefix(self, prompt):
        kept = c.c_size_t()
        call("keep_prefix", self.handle, *token_list(prompt), c.byref(kept))
        return kept.value

    def reset(self):
        library().tokenmill_reset(self.handle)

    def text(self, token):
        text, size = c.c_void_p(), c.c_size_t()
        call("token_text", self.handle, token, c.byref(text), c.byref(size))
        return c.string_at(text, size.value)

    def embed(self, tokens, skipped=0):
        vector = (c.c_float * self.info.embedding_size)()
        call("embed", self.handle, *token_list(tokens), c.c_size_t(skipped), vector)
        return np.array(vector)
