"""The keys that all trainers of drafters may write. Each kind adds its own."""

import re

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.keys import ARITHMETIC, Keys
from foredraft.models.families import FAMILIES, config_keys
from foredraft.models.spec import ModelSpec

SUSPECT = re.compile(ARITHMETIC.pattern + r"|mask|block|anchor|shift|markov|conv|select|hidden|prefix")
"""Finds the names that speak of a drafter's arithmetic."""
_TRAINERS = Keys(
    fixed={"logit_scale": [1], "use_aux_hidden_state": [True]},
    # Trainers copy the target's config, so a dense drafter can have its settings for experts.
    inert=("*_anchors", "target_*model_*", "*_alpha", "decoder_sparse_step", "norm_topk_prob", "mlp_only_layers"),
)


def check_settings(settings: Json, decoder: ModelSpec, own: Keys) -> None:
    """Refuse a setting that neither the drafter's layers nor its kind reads. Ignoring it could ruin the drafts."""
    (config_keys(FAMILIES[decoder.architecture]) | _TRAINERS | own).check(settings, suspect=SUSPECT)
