"""A running engine, with all that turns requests into its prompts and its tokens into text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tokenmill.config.engine import EngineConfig
from tokenmill.contracts.errors import BadRequestError
from tokenmill.engine.loop import EngineLoop
from tokenmill.frontend.encoder_inputs import Framing
from tokenmill.frontend.sampling_options import SamplingResolver
from tokenmill.ir.plan import ModelPlan, Task
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loading.load import PreparedModel, open_engine, refusing_if_out_of_memory
from tokenmill.text.chat_defaults import ChatDefaults
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.infill import Infiller
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.frontend.pictures import Pictures
    from tokenmill.frontend.speech_tokens import SpeechTokens


_USES: dict[Task, str] = {
    "generate": "generates text. Use chat or plain completions",
    "embed": "gives embeddings. Use the embeddings call",
    "classify": "scores texts. Use rerank or classify",
    "tag": "labels tokens. Use encode, or the route /pooling",
    "answer": "answers questions about a context. Use chat or plain completions",
    "caption": "describes an image. Use chat completions",
    "transcribe": "transcribes speech. Use audio transcriptions, or `tokenmill transcribe`",
}


@dataclass(frozen=True)
class LoadedModel:
    name: str
    config: EngineConfig
    device: str
    context_window: int
    plan: ModelPlan
    adapters: Sequence[str]
    tokenizer: Tokenizer
    framing: Framing
    chat_template: ChatTemplate
    infiller: Infiller
    pictures: "Pictures | None"
    sampling: SamplingResolver
    grammars: GrammarCompiler
    loop: EngineLoop
    window_note: str
    """Why the context window is below the model's own. Empty if it is not."""
    adapted: Mapping[str, "LoadedModel"] = field(default_factory=dict)
    """By adapter: the same running model with that one's tokenizer, template and settings."""
    speech: "SpeechTokens | None" = None

    def named(self, name: str | None) -> "LoadedModel":
        return self.adapted.get(name or "", self)

    def window_within(self, asked: int | None) -> int:
        """A request may narrow the context window, but not widen it."""
        return min(self.context_window, asked or self.context_window)

    def require(self, *tasks: Task) -> None:
        if self.plan.task not in tasks:
            raise BadRequestError(f"This model {_USES[self.plan.task]}.", "model")

    def adapter_of(self, name: str | None) -> int | None:
        """The index of the LoRA adapter, or None for the base model.

        A model with adapters refuses an unknown name, since it may be a misspelled adapter.
        """
        if name in self.adapters:
            return self.adapters.index(name)
        if self.adapters and name and name.removeprefix("HF://") != self.name.removeprefix("HF://"):
            raise BadRequestError(
                f"model must be {self.name} or one of its adapters: {', '.join(self.adapters)}.",
                "model",
            )
        return None


def model_tokenizers(prepared: PreparedModel) -> list[Tokenizer]:
    """The model's tokenizer, then each adapter's. Those that add no tokens share the model's."""
    model = prepared.model
    base = model.checkpoint.vocabulary.tokenizer
    shared = Tokenizer(base)
    owns = (checkpoint.vocabulary.tokenizer for checkpoint in model.adapter_checkpoints)
    return [shared, *(shared if own is base else Tokenizer(own) for own in owns)]


def sampling_resolvers(
    prepared: PreparedModel, tokenizers: Sequence[Tokenizer]
) -> list[SamplingResolver]:
    """The model's resolver, then each adapter's. Building them checks the sampling defaults."""
    model, defaults = prepared.model, prepared.options.defaults
    checkpoints = (model.checkpoint, *model.adapter_checkpoints)
    width = model.plan.vocabulary_size
    sizes = model.vocabulary_sizes or [width]
    return [
        SamplingResolver(
            checkpoint, tokenizer, replace(model.plan, vocabulary_size=size), defaults, width
        )
        for checkpoint, tokenizer, size in zip(checkpoints, tokenizers, sizes, strict=True)
    ]


@refusing_if_out_of_memory()
def load_model(prepared: PreparedModel) -> LoadedModel:
    options, model, sizing = prepared.options, prepared.model, prepared.sizing
    plan, vocabulary = model.plan, model.checkpoint.vocabulary
    tokenizer, *adapter_tokenizers = tokenizers = model_tokenizers(prepared)
    resolver, *adapter_sampling = sampling_resolvers(prepared, tokenizers)

    framing, pictures = Framing(tokenizer), None
    if model.cut is not None:
        from tokenmill.frontend.pictures import Pictures  # Pillow is slow to import.

        pictures = Pictures(
            model.cut,
            tokenizer,
            options.allow_media_hosts,
            plan.images,
        )

    speech = None
    if plan.audio is not None:
        from tokenmill.frontend.speech_tokens import SpeechTokens

        speech = SpeechTokens(model.checkpoint, tokenizer, plan.vocabulary_size)

    examples = [dict(message) for message in options.messages]
    defaults = ChatDefaults(options.system, examples, options.reasoning_effort)

    def template_of(own: Vocabulary, tokenizer: Tokenizer) -> ChatTemplate:
        variables = {**own.named_tokens, **(options.defaults.get("chat_template_kwargs") or {})}
        prefix = tuple(framing.opening()) if plan.chat_needs_bos else own.chat_prefix
        ends = own.end_tokens
        return ChatTemplate(
            own.chat_templates,
            variables,
            tokenizer,
            prefix,
            pictures,
            ends,
            defaults,
            plan.image_refusal,
        )

    loop = open_engine(prepared, tokenizer, adapter_tokenizers)
    base = LoadedModel(
        name=prepared.name,
        config=sizing.config,
        device=model.device,
        context_window=sizing.context_window,
        plan=plan,
        adapters=list(options.lora),
        tokenizer=tokenizer,
        framing=framing,
        chat_template=template_of(vocabulary, tokenizer),
        infiller=Infiller(tokenizer, vocabulary.named_tokens),
        pictures=pictures,
        sampling=resolver,
        grammars=GrammarCompiler(tokenizer, resolver.end_tokens, plan.vocabulary_size),
        loop=loop,
        window_note=sizing.window_note,
        speech=speech,
    )
    # Each compiler indexes the vocabulary, so adapters with the same end tokens share one.
    compilers = {(tokenizer, resolver.end_tokens): base.grammars}
    adapted = {}
    for adapter, checkpoint, own, sampling in zip(
        options.lora, model.adapter_checkpoints, adapter_tokenizers, adapter_sampling, strict=True
    ):
        if (key := (own, sampling.end_tokens)) not in compilers:
            compilers[key] = GrammarCompiler(*key, plan.vocabulary_size)
        is_own = checkpoint.vocabulary != vocabulary
        template = template_of(checkpoint.vocabulary, own) if is_own else base.chat_template
        adapted[adapter] = replace(
            base,
            tokenizer=own,
            chat_template=template,
            infiller=Infiller(own, checkpoint.vocabulary.named_tokens) if is_own else base.infiller,
            sampling=sampling,
            grammars=compilers[key],
        )
    return replace(base, adapted=adapted)
