"""Grows drafts in the target's tokens from a small model that has another tokenizer.

The tree, the budget, lookup and grammars all work on the target's tokens, as they do for any drafter. To expand a node,
the small model reads the node's text in its own tokens. Each of its likeliest next tokens is then spelled out and
encoded by the target's tokenizer, which gives a child, a chain of children, or a longer token in place of the node.
Acceptance by match takes drafts from anywhere, so a poor translation costs only speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.grow.host import HostDrafter
from foredraft.drafters.grow.payoff import INVERSE_TEMPERATURE
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.translating.masses import Masses
from foredraft.drafters.small.translating.runner import Branches, Path, TranscriptRunner
from foredraft.drafters.small.translating.transcript import Transcript
from foredraft.drafters.small.translating.translator import Translator

_SAMPLED_CANDIDATES = 24  # Sampling noise rarely lifts a token from further down, and the model rarely has it right.
_COMPLETIONS = 4
_LEAST_PROB = 0.003
_MERGING_DISCOUNT = 0.02
_RULED_OUT = 1e-30


class Candidate(NamedTuple):
    """One way for a node's text to go on."""

    prob: float
    piece: bytes
    """The bytes that it adds, which are none for the end of the turn."""
    drafter_path: Path
    """The drafter's tokens for the whole text after the settled ones, with the piece."""

    def times(self, factor: float) -> "Candidate":
        return Candidate(self.prob * factor, self.piece, self.drafter_path)


@dataclass(eq=False)
class TranslatedDraft:
    context: Context
    draft: Draft
    branches: Branches
    lag: int
    expanded: set[Node] = field(default_factory=set)
    masses: Masses = field(default_factory=Masses)
    drafter_paths: dict[Path, Path] = field(default_factory=dict)
    """For each draft path that the small model proposed, the tokens in which it did so."""

    @property
    def free_slots(self) -> int:
        return max(0, 4 * self.draft.max_rows - len(self.expanded))

    def node_at(self, path: Path) -> Node | None:
        """The node with this path, or None if a grammar has forbidden it."""
        node: Node | None = self.draft.root
        for token in path:
            node = node and node.children.get(token)
        return node


class TranslatingDrafter(HostDrafter[TranslatedDraft]):
    def __init__(
        self,
        runner: TranscriptRunner,
        translator: Translator,
        target_vocabulary: int,
        *,
        width: int,
        lookup: LookupDrafter | None,
    ) -> None:
        super().__init__(width=width, lookup=lookup)
        self.runner = runner
        self._translator = translator
        self._target_vocabulary = target_vocabulary
        self._transcripts: WeakKeyDictionary[Context, Transcript] = WeakKeyDictionary()
        self._busy: set[Transcript] = set()

    def forget(self) -> None:
        super().forget()
        self.runner.pool.forget_prefixes()

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        try:
            super().propose(drafts, budget)
        finally:
            for transcript in self._busy:
                self.runner.pool.shrink(transcript.table, len(transcript.tokens))
            self._busy.clear()

    def transcript(self, context: Context) -> Transcript:
        """The sequence's text in the small model's tokens, up to date and ready to run."""
        if context not in self._transcripts:
            self._transcripts[context] = Transcript(self._translator, context.prompt, scope=context.prefix_scope)
        transcript = self._transcripts[context]
        transcript.update(context.tokens)
        self.runner.open(transcript)
        return transcript

    def _prefill_rows(self, context: Context) -> int:
        return min(len(context.tokens), self.runner.window)

    def _prefill(self, contexts: Sequence[Context]) -> None:
        for context in contexts:
            transcript = self.transcript(context)
            progress = min(1.0, context.table.num_computed_tokens / len(context.tokens))
            self.runner.prefill(transcript, int(progress * len(transcript.tokens)))

    def _start(self, context: Context, draft: Draft) -> TranslatedDraft | None:
        if not (transcript := self.transcript(context)).tokens:
            return None
        self._busy.add(transcript)
        lag = 1 + len(transcript.tokens) - transcript.table.num_computed_tokens
        return TranslatedDraft(context, draft, Branches(transcript), lag)

    def _expand(self, nodes: dict[TranslatedDraft, list[Node]], budget: Budget) -> None:
        paths = {state: {node: self._drafter_paths(state, node) for node in own} for state, own in nodes.items()}
        wanted = {
            state.branches: list(dict.fromkeys(path for pair in own.values() for path in pair))
            for state, own in paths.items()
        }
        self.runner.read(wanted, budget, self._busy)
        for state, own in paths.items():
            state.expanded.update(own)
            for node, (path, *before) in own.items():
                if path in state.branches.logits:
                    self._branch(state, node, self._candidates(state, node, path, backs_up=bool(before)))

    def _drafter_paths(self, state: TranslatedDraft, node: Node) -> list[Path]:
        """The small model's tokens for a node's text, followed by the same without the last if it may be unfinished.

        Text that the small model did not write itself can end inside one of its tokens, such as a newline that it
        would write together with the next line's indentation.
        """
        if node.path in state.drafter_paths:
            return [state.drafter_paths[node.path]]
        drafter = self._translator.drafter
        path = drafter.tokenize_unfinished(state.branches.transcript.tail + self._translator.spell(node.path))
        return [path, path[:-1]] if path and drafter.extensions(path[-1]) else [path]

    def _candidates(self, state: TranslatedDraft, node: Node, path: Path, *, backs_up: bool) -> list[Candidate]:
        """The likeliest continuations of a node's text, best first."""
        drafter, sampler = self._translator.drafter, state.context.sampler
        count = self._width + 2 if sampler.is_argmax else _SAMPLED_CANDIDATES
        ranking = self.runner.decoder.backend.gumbel_top_k(
            state.branches.logits[path], 0, 0, count, INVERSE_TEMPERATURE
        )
        candidates = [
            Candidate(prob, drafter.spell(token), (*path, token))
            for token, prob in zip(*ranking, strict=True)
            if prob > 0 and (drafter.spell(token) or self._translator.special_to_target(token) is not None)
        ]
        if backs_up and (completions := self._completions(state, node, path)):
            total = 1 + sum(completion.prob for completion in completions)
            candidates = sorted((each.times(1 / total) for each in candidates + completions), reverse=True)
        if not node.path:
            candidates = self._discount_merges(state.context.tokens[-1], candidates)
        return candidates if sampler.is_argmax else self._apply_settings(state, node, candidates)

    def _completions(self, state: TranslatedDraft, node: Node, path: Path) -> list[Candidate]:
        """Longer tokens in place of the path's last, each with its odds against that token."""
        drafter, logits = self._translator.drafter, state.branches.logits[path[:-1]]
        longer = np.array(drafter.extensions(path[-1]))
        longer = longer[longer < len(logits)]
        completions, last = [], node.path[-1] if node.path else state.context.tokens[-1]
        for token in longer[np.argsort(-logits[longer])[:_COMPLETIONS]].tolist():
            odds = math.exp(min(30.0, INVERSE_TEMPERATURE * float(logits[token] - logits[path[-1]])))
            piece = drafter.spell(token)[len(drafter.spell(path[-1])) :]
            if odds > _LEAST_PROB and piece and not self._translator.would_merge(last, piece):
                completions.append(Candidate(odds, piece, (*path[:-1], token)))
        return completions

    def _discount_merges(self, committed: int, candidates: list[Candidate]) -> list[Candidate]:
        """The target has ended a token here, which speaks against any text that would have made that token longer."""
        merging = [self._translator.would_merge(committed, each.piece) for each in candidates]
        lost = (1 - _MERGING_DISCOUNT) * sum(each.prob for each in compress(candidates, merging))
        factors = ((_MERGING_DISCOUNT if merges else 1) / (1 - lost) for merges in merging)
        return sorted(map(Candidate.times, candidates, factors), reverse=True)

    def _apply_settings(self, state: TranslatedDraft, node: Node, candidates: list[Candidate]) -> list[Candidate]:
        """Rate each candidate as the request's sampler would rate its first token, with the target's own noise."""
        first_tokens = {each: tokens[0] for each in candidates if (tokens := self._tokens_alone(each))}
        if not first_tokens:
            return []
        best = next(iter(first_tokens))
        top = state.branches.logits[best.drafter_path[:-1]][best.drafter_path[-1]]  # Penalties act on real logits.
        logits = top + np.log([each.prob / best.prob for each in first_tokens]) / INVERSE_TEMPERATURE
        probs = state.context.sampler.guess_among(
            list(first_tokens.values()), logits, self._target_vocabulary, node.path, INVERSE_TEMPERATURE
        )
        rated = zip(probs, first_tokens, strict=True)
        return sorted((Candidate(prob, *each[1:]) for prob, each in rated if prob > _RULED_OUT), reverse=True)

    def _tokens_alone(self, candidate: Candidate) -> Path:
        """The target's tokens for a candidate if it begins a new token."""
        if candidate.piece:
            tokens = self._translator.target.tokenize(candidate.piece)
            return tokens if max(tokens, default=0) < self._target_vocabulary else ()
        end = self._translator.special_to_target(candidate.drafter_path[-1])
        return (end,) if end is not None and end < self._target_vocabulary else ()

    def _branch(self, state: TranslatedDraft, node: Node, candidates: list[Candidate]) -> None:
        """Add the `width` best candidates to the draft."""
        masses, added = state.masses, 0
        masses.adopt(node.path)
        mass = masses.ending.get(node.path, 0.0)
        for candidate in candidates:
            if added == self._width or (added and candidate.prob < _LEAST_PROB):
                break
            if candidate.piece:
                path = self._translator.extend(state.context.tokens[-1], node.path, candidate.piece)
            else:
                path = node.path + self._tokens_alone(candidate)
            if path and path != node.path and max(path) < self._target_vocabulary:
                if not added and path[: len(node.path)] == node.path and not node.forced:
                    node.top1 = path[len(node.path)]
                masses.move(node.path, path[: state.draft.max_depth], mass * candidate.prob)
                state.drafter_paths.setdefault(path, candidate.drafter_path)
                added += 1
        for path, probs in masses.take_changes():
            if parent := state.node_at(path):
                self._add_children(state, parent, probs)

    def _expandable(self, state: TranslatedDraft) -> list[Node]:
        """Nothing follows the end of a turn, and a node inside a token of the small model has a child already."""
        masses, spell = state.masses, self._translator.target.spell
        return [
            node
            for node in super()._expandable(state)
            if not node.path or (spell(node.path[-1]) and (node.path in masses.ending or node.path not in masses))
        ]
