"""Start-up: from names and settings to a running engine. All that can be refused is, before weights download."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from foredraft.cache.tails import Tails
from foredraft.drafters.grow.watch import AcceptanceWatch
from foredraft.drafters.loading.protocol import DraftSource, LoadRequest, Needs, Target
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.smc.drafter import ParticleDrafter
from foredraft.engine.step import Engine
from foredraft.methods import Method
from foredraft.models.source import ModelSource
from foredraft.params import check_quantize
from foredraft.runtime.assembly import assemble
from foredraft.runtime.cards import model_card
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.runtime.devices import is_cuda
from foredraft.runtime.footprint import Footprint, Planned, reporting_memory_errors
from foredraft.runtime.pairing import check_placement, choose_drafter, repays_on_gpu
from foredraft.runtime.plan import MemoryPlan, plan_memory, plan_target
from foredraft.runtime.prefix_files import page_memory, saved_prefixes
from foredraft.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Loaded:
    engine: Engine
    method: Method
    tokenizer: Tokenizer
    memory: MemoryPlan
    particle_drafter: ParticleDrafter | None
    """The drafter for SMC-SD requests, if the draft model can serve them."""
    draft_name: str | None
    weight_bytes: int
    on_gpu: bool
    card: dict[str, Any]


def load(config: RuntimeConfig, surroundings: Surroundings) -> Loaded:
    # Check the arguments, read the target's small files, and choose its device.
    method, limits, devices = config.chosen_method(), config.limits(), config.devices()
    limits = replace(limits, promised_bytes=surroundings.promised_bytes)
    quantize = check_quantize(config.quantize)
    planned, hardware = plan_target(ModelSource(config.model), devices, limits, quantize=quantize)
    target = Target(planned.source, repays_on_gpu(planned, hardware, method))
    tokenizer = target.tokenizer

    # Choose a drafter that fits beside the target, and size the KV cache from the memory that is left.
    def plan_with(source: DraftSource) -> MemoryPlan:
        check_placement(source, method, hardware)
        footprint = Footprint(
            source.name, hardware.drafter, lambda on: source.needs(target, on, method), source.runs_apart
        )
        return plan_memory(planned, limits, footprint)

    source = choose_drafter(target, config.draft, method, check_room=plan_with)
    memory = plan_with(source) if source else plan_memory(planned, limits)
    if not limits.asked_tokens:
        _announce_cut(planned, memory)

    # Load the weights.
    needs = source.needs(target, hardware.drafter, method) if source else Needs(weight_bytes=0)
    decoder, draft = planned.decoder(memory.pages, needs.aux_hidden_layers, memory.transient), None
    if source:
        with reporting_memory_errors(source.name, hardware.drafter):
            draft = source.load(
                LoadRequest(
                    target=target,
                    decoder=decoder,
                    backend=hardware.drafter,
                    pages=memory.pages,
                    settings=method,
                    transient=memory.transient,
                )
            )

    # Share out the threads and find the cost curves. Timing a model takes a scratch KV cache, and so memory.
    with reporting_memory_errors(target.source.name, hardware.target):
        speculation = assemble(method, hardware, decoder, draft, runs_apart=bool(source and source.runs_apart))
    if source and draft and draft.trained:
        speculation = replace(speculation, watch=AcceptanceWatch(source.name, target.source.name))
    turn_ends, cache = tokenizer.end_tokens(decoder.config), decoder.cache
    saved = saved_prefixes(planned, decoder, draft, surroundings.prefix_bytes)
    # Sliding windows and recurrent states are not in the pages, so those models compute each sample's tail.
    tails = Tails(pages) if not memory.transient and (pages := page_memory(decoder, draft)) else None
    scheduler = Scheduler(
        memory.pages, memory.max_batch, cache.prefill_rows, needs.lookahead, cache.transient, turn_ends, saved, tails
    )
    return Loaded(
        engine=Engine(decoder, scheduler, speculation),
        method=method,
        tokenizer=tokenizer,
        memory=memory,
        particle_drafter=ParticleDrafter(draft.language_model) if draft and draft.language_model else None,
        draft_name=source.name if source else None,
        weight_bytes=decoder.nbytes + (draft.weight_bytes if draft else 0),
        on_gpu=is_cuda(hardware.target) or is_cuda(hardware.drafter),
        card=model_card(planned.source),
    )


def _announce_cut(planned: Planned, memory: MemoryPlan) -> None:
    """Say so if free memory, and not the model, limits the context."""
    if memory.max_context < (whole := planned.spec.context_limit(None)):
        hint = "; kv_cache_dtype='int8' (--kv-cache-dtype int8) holds more" * (planned.backend.kv_cache_dtype != "int8")
        logging.getLogger("foredraft").warning(
            "Free memory limits the context to %d of the model's %d tokens%s.", memory.max_context, whole, hint
        )
