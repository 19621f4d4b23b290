"""transformers has Muse Glimmer only with its vision tower. This gives its text model a head, as other families have.

tests/models/test_decoder.py also compares our logits with those of the whole model.
"""

import torch
from transformers import AutoModelForCausalLM, GenerationMixin, MuseGlimmerTextConfig, MuseGlimmerTextModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.muse_glimmer.modeling_muse_glimmer import MuseGlimmerPreTrainedModel


class MuseGlimmerForCausalLM(MuseGlimmerPreTrainedModel, GenerationMixin):
    config_class = MuseGlimmerTextConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = MuseGlimmerTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **options):
        result, cap = self.model(input_ids, **options), self.config.final_logit_softcapping
        logits = cap * torch.tanh(self.lm_head(result.last_hidden_state) * self.config.output_multiplier / cap)
        return CausalLMOutputWithPast(logits=logits, cache=result.cache, hidden_states=result.hidden_states)


def register():
    # `register` passes over a config class that transformers itself defines.
    AutoModelForCausalLM._model_mapping._extra_content[MuseGlimmerTextConfig] = MuseGlimmerForCausalLM
