"""EAGLE, EAGLE-3 and Medusa in plain torch, with the names of their authors' checkpoints."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

HEADS, HEAD_SIZE, INNER = 4, 16, 96
SHORT_VOCABULARY = 200


def rotate(x):
    angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** -(
        torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE
    )
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Layer(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        wide, narrow = HEADS * HEAD_SIZE, HEADS // 2 * HEAD_SIZE
        self.self_attn = linears(
            q_proj=(inputs, wide),
            k_proj=(inputs, narrow),
            v_proj=(inputs, narrow),
            o_proj=(wide, hidden),
        )
        self.mlp = linears(
            gate_proj=(hidden, INNER), up_proj=(hidden, INNER), down_proj=(INNER, hidden)
        )
        self.post_attention_layernorm = nn.RMSNorm(hidden, 1e-6)

    def forward(self, x, seen):
        q, k, v = (
            self.self_attn[f"{name}_proj"](seen).unflatten(-1, (-1, HEAD_SIZE)).transpose(-2, -3)
            for name in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.self_attn["o_proj"](mixed.transpose(-2, -3).flatten(-2))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + self.mlp["down_proj"](gated)


class Head(nn.Module):
    spread = 0.15

    def __init__(self, target):
        super().__init__()
        self.__dict__["target"] = target.requires_grad_(False)  # Not among its own weights.
        self.hidden, self.vocabulary = target.config.hidden_size, target.config.vocab_size

    def settings(self):
        return {
            "hidden_size": self.hidden,
            "vocab_size": self.vocabulary,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS // 2,
            "head_dim": HEAD_SIZE,
            "intermediate_size": INNER,
        }

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.settings()))
        return folder

    def scrambled(self):
        for name, parameter in self.named_parameters():
            parameter.data.normal_(1.0 if "norm" in name else 0.0, self.spread)
        return self

    def target_states(self, tokens):
        """The input of each layer, and last the state after the final norm."""
        return self.target(tokens, output_hidden_states=True).hidden_states


class Eagle(Head):
    # It has no final norm, so larger weights would magnify the rounding of the kept states.
    spread = 0.1

    def __init__(self, target):
        super().__init__(target)
        self.embed_tokens = nn.Embedding.from_pretrained(target.model.embed_tokens.weight.clone())
        self.fc = nn.Linear(2 * self.hidden, self.hidden)
        self.layers = nn.ModuleList([Layer(self.hidden, self.hidden)])

    def states(self, tokens):
        return self.target_states(tokens)[-1]

    def forward(self, next_tokens, states):
        x = self.fc(torch.cat([self.embed_tokens(next_tokens), states], -1))
        x = self.layers[0](x, x)
        return x, self.target.lm_head(x)

    def by_target_token(self, chances):
        return chances

    def chances_after(self, tokens, path):
        """Of each token, to follow the guessed `path` after the known `tokens`."""
        states = self.states(torch.tensor([tokens[:-1]]))
        for depth in range(len(path) + 1):
            x, logits = self(torch.tensor([tokens[1:] + path[:depth]]), states)
            states = torch.cat([states, x[:, -1:]], 1)
        return self.by_target_token(logits[0, -1].softmax(-1))


class Eagle3(Head):
    def __init__(self, target):
        super().__init__(target)
        self.fc = nn.Linear(3 * self.hidden, self.hidden, bias=False)
        self.midlayer = Layer(2 * self.hidden, self.hidden)
        self.midlayer.input_layernorm = nn.RMSNorm(self.hidden, 1e-6)
        self.midlayer.hidden_norm = nn.RMSNorm(self.hidden, 1e-6)
        self.norm = nn.RMSNorm(self.hidden, 1e-6)
        self.lm_head = nn.Linear(self.hidden, SHORT_VOCABULARY, bias=False)
        kept = torch.randperm(self.vocabulary)[:SHORT_VOCABULARY].sort().values
        self.register_buffer("d2t", kept - torch.arange(SHORT_VOCABULARY))
        self.register_buffer("t2d", torch.isin(torch.arange(self.vocabulary), kept))

    def settings(self):
        return super().settings() | {"draft_vocab_size": SHORT_VOCABULARY}

    def states(self, tokens):
        inputs = self.target_states(tokens)[:-1]
        return self.fc(torch.cat([inputs[2], inputs[len(inputs) // 2], inputs[-3]], -1))

    def forward(self, next_tokens, states):
        layer, embedded = self.midlayer, self.target.model.embed_tokens(next_tokens)
        x = layer(
            states, torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)
        )
        return x, self.lm_head(self.norm(x))

    def by_target_token(self, chances):
        tokens = torch.arange(SHORT_VOCABULARY) + self.d2t
        return torch.zeros(self.vocabulary).index_copy(0, tokens, chances)

    chances_after = Eagle.chances_after


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)

    def forward(self, x):
        return x + functional.silu(self.linear(x))


class Medusa(Head):
    def __init__(self, target):
        super().__init__(target)
        self.medusa_head = nn.ModuleList(
            nn.Sequential(
                Block(self.hidden),
                Block(self.hidden),
                nn.Linear(self.hidden, self.vocabulary, bias=False),
            )
            for _ in range(3)
        )

    def settings(self):
        return {"medusa_num_heads": 3, "medusa_num_layers": 2}

    def chances_after(self, tokens, path):
        state = self.target_states(torch.tensor([tokens[:-1]]))[-1][0, -1]
        return self.medusa_head[len(path)](state).softmax(-1)


KINDS = {"eagle": Eagle, "eagle3": Eagle3, "medusa": Medusa}
