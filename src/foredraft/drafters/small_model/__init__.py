"""A small language model with the target's tokenizer, which drafts one token in each of its passes."""

from foredraft.drafters.small_model.runner import DraftModelRunner, DraftState

SmallModel, Reading = DraftModelRunner, DraftState  # Released names.
