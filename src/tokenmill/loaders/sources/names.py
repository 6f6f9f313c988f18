"""Which model of the library a name means. docs/models.md gives the order of the rules."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.contracts.errors import LibraryError, ModelNotFoundError
from tokenmill.loaders.sources import created, git, hub, modelscope, ollama_store
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.hub_name import HubName, parse_hub_name
from tokenmill.loaders.sources.local_model import LocalModel, plain_name
from tokenmill.loaders.sources.policy import Policy, download_policy
from tokenmill.loaders.sources.short_names import SHORT_NAMES, expand_short_name, full_short_name
from tokenmill.loaders.sources.stores import copy_of, list_stores
from tokenmill.system.files import is_written_as_path

# Long enough for a signed URL.
_LONGEST_NAME = 8192
_SHOWN_CHARACTERS = 400
_MOST_SUGGESTIONS = 3
_MOST_CHOICES = 8
_LEAST_SIMILARITY = 0.7
_OLLAMA_STYLE_NAME = re.compile(r"[a-z][a-z\d._-]*(:[\w.-]+)?")


def list_models() -> list[LocalModel]:
    """Sorted by name. A model that a short name leads to goes by that name."""
    models = list_stores()
    taken = {plain_name(model.name) for model in models}
    for short, target in SHORT_NAMES.items():
        repository, _, tag = target.partition(":")
        copy = copy_of(repository, tag or None, models)
        if copy is None or short in taken or copy.store == "Ollama":
            continue
        sizeless = short.partition(":")[0]
        is_default = full_short_name(sizeless) == short and sizeless not in taken
        aliases = (copy.name, sizeless) if is_default else (copy.name,)
        models[models.index(copy)] = replace(copy, name=short, aliases=aliases)
    return sorted(models, key=lambda model: model.name.lower())


def find(name: str, exact: bool = False) -> LocalModel:
    """The model of this name or, unless `exact`, with this part of a name. Never a path."""
    return _with_settings(name) or find_among(name, list_models(), exact)


def find_among(name: str, models: Sequence[LocalModel], exact: bool = False) -> LocalModel:
    """As `find`, in a listing that the caller has kept."""
    _check_length(name)
    if (model := _named(name, models)) is not None:
        return model
    # Each of these names one model, which another of a longer name must not stand in for.
    is_complete = exact or expand_short_name(name) or parse_hub_name(name)
    matches = [] if is_complete else _with_part(name, models)
    if len(matches) > 1:
        choices = ", ".join(model.name for model in matches[:_MOST_CHOICES])
        raise LibraryError(
            f"{len(matches)} models have {name!r} in their names, such as {choices}."
        )
    if not matches:
        shown = without_secrets(name[:_SHOWN_CHARACTERS])
        hint = suggestions(name, models) or "`tokenmill list` shows those that it has."
        raise ModelNotFoundError(f"The library has no model {shown!r}. {hint}")
    return matches[0]


def meaning_of(name: str, exact: bool = False) -> LocalModel | str:
    """For a name that is no path here: a model of the library, or else where to download it."""
    _check_length(name)
    if (model := _with_settings(name)) is not None:
        return model
    source = expand_short_name(name) or name
    if on_hub := parse_hub_name(source):
        is_elsewhere = not on_hub.has_prefix and modelscope.is_default_hub()
        if is_elsewhere or on_hub.revision or download_policy() is Policy.REDO:
            return source
        if hub.find_cached(on_hub.repository, None, on_hub.tag):
            return source  # Most starts end here, without listing the library.
        model = _named(name, list_models())
        return model if model is not None and _stands_for(model, on_hub) else source
    if "://" in name or git.is_git_url(name) or modelscope.NAME_PREFIX.match(name):
        return name
    if name.lower().endswith(".gguf"):
        raise ModelNotFoundError(f"The file {name} does not exist.")
    if is_written_as_path(name):
        raise unknown_name(name)
    try:
        return find(name, exact)
    except ModelNotFoundError:
        hint = suggestions(name, list_models()) or "`tokenmill list` shows those that it has."
        if _OLLAMA_STYLE_NAME.fullmatch(name):
            hint += (
                " Ollama's registry is not read: give the model's GGUF repository on the Hugging"
                " Face Hub, or download it with `ollama pull` first."
            )
        raise unknown_name(name, f"The library has no such model. {hint}") from None


def _check_length(name: str) -> None:
    if len(name) > _LONGEST_NAME:
        raise ModelNotFoundError(
            f"A model's name may have {_LONGEST_NAME} characters, and this one has {len(name)}."
        )


def _stands_for(model: LocalModel, name: HubName) -> bool:
    """Whether a copy of one of a repository's models is the one that the hub would give."""
    if model.repository is None or model.repository.lower() != name.repository.lower():
        return True  # It has this name for another reason, as in Ollama's store.
    # A name without a tag means the safetensors, in a repository that may have both kinds.
    return bool(name.tag) or model.file is None or "gguf" in name.repository.lower()


def unknown_name(name: str, hint: str = "") -> ModelNotFoundError:
    return ModelNotFoundError(
        f"No file or folder {without_secrets(name[:_SHOWN_CHARACTERS])!r} exists, and it is "
        "neither a URL nor a Hub name, such as org/name, org/name@revision or org/name:Q4_K_M. "
        f"{hint}".rstrip()
    )


def suggestions(name: str, models: Sequence[LocalModel]) -> str:
    """A question that offers the nearest names, or nothing."""
    if full := full_short_name(name):
        return f"`tokenmill pull {full}` downloads it."
    typed = _letters(name[:_SHOWN_CHARACTERS])
    known = {own: model.name for model in models for own in (model.name, *model.aliases)}
    scores: dict[str, float] = {}
    for own, shown in ({short: short for short in SHORT_NAMES} | known).items():
        untagged = own.partition(":")[0]
        forms = map(_letters, (own, untagged, untagged.rpartition("/")[2]))
        score = max(difflib.SequenceMatcher(None, typed, form).ratio() for form in forms)
        if own in known and typed and typed in _letters(own):
            score = 1
        scores[shown] = max(score, scores.get(shown, 0))
    nearest = sorted(scores, key=lambda shown: (-scores[shown], shown not in known))
    close = [shown for shown in nearest[:_MOST_SUGGESTIONS] if scores[shown] >= _LEAST_SIMILARITY]
    return f"Did you mean {' or '.join(close)}?" if close else ""


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", plain_name(name))


def _with_settings(name: str) -> LocalModel | None:
    """A created model or one of Ollama's. These come first, and are found without a listing."""
    return created.find_created(name) or next(ollama_store.list_store(name), None)


def _named(name: str, models: Sequence[LocalModel]) -> LocalModel | None:
    # Ollama's own qwen3:8b also serves for the short name qwen3.
    for wanted in filter(None, (plain_name(name), full_short_name(name))):
        for model in models:
            if wanted in map(plain_name, (model.name, *model.aliases)):
                return model
    on_hub = parse_hub_name(expand_short_name(name) or name)
    if on_hub is None:
        return None
    if on_hub.revision is None:
        return copy_of(on_hub.repository, on_hub.tag, _without_other_files(on_hub, models))
    path = hub.find_cached(on_hub.repository, on_hub.revision, on_hub.tag)
    return next((model for model in models if model.store == "hub" and model.path == path), None)


def _without_other_files(name: HubName, models: Sequence[LocalModel]) -> list[LocalModel]:
    """Leaves out the cached models for which the hub's listing says that the name means another."""

    def is_meant(model: LocalModel) -> bool:
        if model.store != "hub" or model.repository is None:
            return True
        return model.path == hub.find_cached(model.repository, None, name.tag)

    copies = [one for one in models if (one.repository or "").lower() == name.repository.lower()]
    return list(filter(is_meant, copies))


def _with_part(name: str, models: Sequence[LocalModel]) -> list[LocalModel]:
    """A name that lacks only its tag comes before those that merely contain the part."""
    if not (part := plain_name(name).strip()):
        return []
    untagged = [model for model in models if model.name.lower().partition(":")[0] == part]
    return untagged or [model for model in models if has_part(model, part)]


def has_part(model: LocalModel, part: str) -> bool:
    return any(part.lower() in own.lower() for own in (model.name, *model.aliases))


def is_reserved(name: str) -> bool:
    """Whether it is a short name, or that of a model with settings of its own."""
    return bool(expand_short_name(name) or _with_settings(name))
