"""What BERT and its successors share: attention in both directions, and no cache."""

from abc import abstractmethod

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ModelPlan, Pooling
from tokenmill.models.config import Config
from tokenmill.models.layers import Layers, Model, NormStyle, head_size_of, read_count
from tokenmill.models.pooling import PoolingMode, pooled_plan, pooling_of


class Encoder(Layers, Model):
    """A family gives `embed`, `layer`, `naming` and the head of its classifiers."""

    def __init__(self, config: Config, norms: NormStyle, window: int) -> None:
        super().__init__(config, norms)
        self.window = window
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.vocabulary_size = config.size("vocab_size")
        head_size = config.size("head_dim", head_size_of(config, self.hidden, self.heads))
        self.style = AttentionStyle(head_size, head_size**-0.5, "bidirectional")
        config.ignore("is_causal")  # Ettin's configs say that it is false, as in every encoder.
        self.classifies_by: PoolingMode = "first"

    @abstractmethod
    def embed(self) -> Value:
        """The first layer's input, [tokens, hidden]."""

    @abstractmethod
    def layer(self, x: Value, index: int) -> Value: ...

    @abstractmethod
    def naming(self) -> Naming: ...

    @abstractmethod
    def classifier(self, pooled: Value, classes: int) -> Value:
        """From [texts, hidden] to the scores of the texts' classes."""

    def token_classifier(self, x: Value, classes: int) -> Value:
        return self.linear(x, "classifier", classes, True, "exact")

    def final_norm(self, x: Value) -> Value:
        return x

    def plan(self) -> ModelPlan:
        x = self.embed()
        for index in range(read_count(self.config, "num_hidden_layers")):
            x = self.layer(x, index)
        pooling = pooling_of(self.config, self.classifies_by) or Pooling("mean")
        by_token = self.config.is_architecture("ForTokenClassification")
        head = self.token_classifier if by_token else self.classifier
        x, size = self.final_norm(x), self.vocabulary_size
        return pooled_plan(self, x, pooling, self.window, size, self.naming(), head)

    def embed_tokens(self) -> Value:
        name, size = "embeddings.word_embeddings", self.vocabulary_size
        return self.trace.embed(self.embedding_table(name, size, self.hidden, "vocabulary"))

    def attention(
        self,
        x: Value,
        name: str,
        style: AttentionStyle,
        has_bias: bool,
        rotation: Value | None = None,
    ) -> Value:
        """Multi-head attention with its four projections, and with RoPE if it has a `rotation`."""
        trace = self.trace
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.heads * style.head_size)
        # These inputs have outliers. Rounding them to 8 bits doubles the error of an embedding.
        queries, keys, values = self.projections(x, name, widths, has_bias, "exact")
        if rotation is not None:
            queries = trace.rope(queries, rotation, style.head_size)
            keys = trace.rope(keys, rotation, style.head_size)
        attended = trace.attention(queries, (keys, values), style, None)
        return self.linear(attended, f"{name}.o_proj", x.width, has_bias)
