"""For make_family_fixtures: the drafts that families are published with, run by transformers."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

STEPS = 3  # guesses in a chain
PUBLISHED = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


class WithMtp(torch.nn.Module):
    """Adds a seeded MTP layer to the checkpoint, and loads both again."""

    def __init__(self, folder, seeded):
        super().__init__()
        self.target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.target.config.num_mtp_layers = 1
        self.target.config.mtp_layer_types = ["full_attention"]
        weights = load_file(folder / "model.safetensors")
        for name, tensor in seeded(MtpModel(self.target, 1).layers[0]).state_dict().items():
            module, _, rest = name.partition(".")
            weights[f"mtp.{PUBLISHED[module]}.{rest}"] = tensor
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        self.mtp = MtpModel.from_pretrained(self.target).float()

    def forward(self, tokens, cache=None):
        states = self.target.model(tokens).last_hidden_state
        return self.step(states[:, :-1], tokens[:, 1:], 1, cache or self.new_cache())

    def new_cache(self):
        return MtpCache(config=self.target.config.get_mtp_config())

    def step(self, states, tokens, first, cache):
        positions = first + torch.arange(tokens.shape[1])[None]
        return self.mtp.forward_layer(0, states, positions, cache, input_ids=tokens)

    @torch.no_grad()
    def expected(self, tokens):
        states = self(tokens[None], cache := self.new_cache())
        chain = [self.target.lm_head(states)[0, -1]]
        for position in range(len(tokens), len(tokens) + STEPS - 1):
            states = self.step(states[:, -1:], best(chain[-1]), position, cache)
            chain.append(self.target.lm_head(states)[0, -1])
        return {"chain_logits": torch.stack(chain)}


def best(logits):
    return logits[:259].argmax().reshape(1, 1)  # the tokenizer has no others


@torch.no_grad()
def assistant(target_folder, target, tokens, seeded, generator):
    """Writes one beside its target. Returns its chain of guesses after the tokens."""
    text = json.loads((target_folder / "config.json").read_text())["text_config"] | {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
    }
    name = f"{target_folder.name}_assistant"
    config = {
        "model_type": name,
        "backbone_hidden_size": 32,
        "use_ordered_embeddings": name == "gemma4_assistant",
        "num_centroids": 9,
        "centroid_intermediate_top_k": 3,
        "text_config": text,
    }
    model = seeded(AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config))))
    if model.masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(288, generator=generator))
    model.save_pretrained(folder := target_folder.with_name(name))
    (folder / "generation_config.json").unlink(missing_ok=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )

    ran = target(tokens[None, :-1], output_hidden_states=True, return_shared_kv_states=True)
    token, state, chain = tokens[None, -1:], ran.hidden_states[-1][:, -1:], []
    for _ in range(STEPS):
        step = model(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], dim=-1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=ran.shared_kv_states,
        )
        logits = step.logits[0, -1]
        unscored = (logits == logits.min()) & bool(model.masked_embedding)
        chain.append(logits.masked_fill(unscored, -torch.inf))
        token, state = best(chain[-1]), step.last_hidden_state
    return {"chain_logits": torch.stack(chain)}
