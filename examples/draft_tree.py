"""Greedy decoding with a tree of drafts, through the three EAGLE operators.

python examples/draft_tree.py [--target MODEL] [--draft MODEL]

The draft model is an ordinary language model here. An EAGLE head would also read the rows of
hidden states that `hidden_states_indices` names. This example shows the flow and is not tuned:
it reads lengths on the host, and its caches never shrink.
"""

import argparse
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from moefuse import ops
from moefuse.speculation.attention import CACHE  # its keyword differs between releases


class Tree(NamedTuple):
    nodes: int
    layers: int
    non_leaves: int  # the most at one depth; a dynamic tree grows so many
    paths: tuple = ()  # of a static tree

    @property
    def is_dynamic(self):
        return not self.paths


STATIC = Tree(
    12, 3, 3, ((0, 1, 4, 9), (0, 1, 4, 10), (0, 1, 5, 11), (0, 1, 6), (0, 2, 7), (0, 3, 8))
)
DYNAMIC = Tree(24, 4, 4)


class Packed:
    """A model that reads all requests' tokens as one sequence. A mask keeps them apart."""

    def __init__(self, model):
        self.model, self.cache = model, DynamicCache(config=model.config)
        self.owners = torch.zeros(0, dtype=torch.long, device=model.device)  # of its entries

    def __call__(self, tokens, positions, counts, sees=None):
        """`sees[i, u]` is whether token i sees the u-th of its request. The default is causal."""
        self.request, place = requests_and_places(counts)
        among_new = place[:, None] >= place if sees is None else sees[:, place]
        among_new &= self.request[:, None] == self.request
        visible = torch.cat([self.request[:, None] == self.owners, among_new], 1)
        self.owners = torch.cat([self.owners, torch.full_like(self.request, -1)])
        return self.model(
            input_ids=tokens[None, : len(place)].long(),
            position_ids=positions[None, : len(place)].long(),
            attention_mask=torch.where(visible, 0, -torch.inf).to(self.model.dtype)[None, None],
            **{CACHE: self.cache},
        ).logits[0]

    def commit(self, rows=slice(None)):
        """Later calls see these tokens of the last call, and no others of it."""
        self.owners[-len(self.request) :][rows] = self.request[rows]


def requests_and_places(counts):
    request = torch.repeat_interleave(counts.long())
    starts = counts.cumsum(0) - counts
    return request, torch.arange(len(request), device=counts.device) - starts[request]


def unpacked(mask):
    bits = mask.flatten(0, 1)[..., None] >> torch.arange(32, device=mask.device)
    return (bits & 1).flatten(1).bool()


def ancestry(paths):
    """[B, D, D]: whether the second node is the first, or one of its ancestors."""
    is_at = (paths[..., None] == torch.arange(paths.shape[1], device=paths.device)).float()
    return torch.einsum("brdi,brdj->bij", is_at, is_at.cumsum(2)) > 0


def draft_trees(draft, first, paths, tree, sizes):
    """Layer 0 reads the tokens that were accepted, and each later one the tree so far.

    An EAGLE head's positions lag one behind its tokens, so a language model adds one.
    """
    logits = draft(first.output_ids, first.position_ids + 1, first.context_lengths)
    draft.commit()
    inputs, drafts = first, {"paths": paths}
    for layer in range(tree.layers):
        if layer:
            inputs = ops.eagle_prepare(
                layer_idx=layer,
                **sizes,
                sequence_lengths=first.sequence_lengths,
                context_lengths=first.sequence_lengths,
                next_draft_tokens=drafts["draft_tokens"],
                next_draft_paths=drafts["paths"],
                hidden_size_batch_level_starts=inputs.hidden_size_batch_level_starts,
            )
            counts = inputs.spec_decoding_generation_lengths
            request, place = requests_and_places(counts)
            offsets = inputs.spec_decoding_position_offsets[request, place]
            sees = unpacked(inputs.spec_decoding_packed_mask)[: len(request)]
            logits = draft(
                inputs.output_ids, inputs.position_ids[request] + offsets + 1, counts, sees
            )
        drafts = ops.eagle_decode(
            layer_idx=layer,
            num_layers=tree.layers,
            logits=logits[inputs.last_token_indices - 1],
            num_last_token_indices=inputs.num_last_token_indices,
            use_dynamic_tree=tree.is_dynamic,
            dynamic_top_k=tree.non_leaves,
            **drafts,
        )._asdict()
    return drafts["draft_tokens"], drafts["draft_lens"], drafts["paths"]


@torch.no_grad()
def generate(target, draft, prompts, tree, new_tokens):
    """The new tokens of each prompt, and [steps, B]: how many each tree yielded."""
    batch, device, target, draft = len(prompts), target.device, Packed(target), Packed(draft)
    sizes = dict(
        num_layers=tree.layers,
        max_non_leaves_per_layer=tree.non_leaves,
        use_dynamic_tree=tree.is_dynamic,
    )
    paths = torch.full((batch, tree.nodes, tree.layers + 1), -1, device=device)
    for row, path in enumerate(tree.paths):
        paths[:, row, : len(path)] = torch.tensor(path)
    input_ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    lengths = counts = torch.tensor([len(prompt) for prompt in prompts], device=device)
    draft_lens, draft_tokens = lengths * 0, lengths.new_full((batch, tree.nodes - 1), -1)

    # Layer 0 shifts each prompt by one, so the draft model reads its first token beforehand.
    draft(input_ids[counts.cumsum(0) - counts], lengths * 0, torch.ones_like(counts))
    draft.commit()
    logits = target(input_ids, requests_and_places(counts)[1], counts)[counts.cumsum(0) - 1]
    outputs, yields = [[] for _ in prompts], []
    while True:
        accepted = ops.eagle_accept(
            logits=logits, draft_tokens=draft_tokens, draft_lens=draft_lens, paths=paths
        )
        for output, tokens in zip(outputs, accepted.accepted_tokens.tolist(), strict=True):
            output += [token for token in tokens if token >= 0]
        yields.append(accepted.accepted_lens)
        if min(map(len, outputs)) >= new_tokens:
            return [output[:new_tokens] for output in outputs], torch.stack(yields)[1:]

        is_generating = draft_lens > 0
        first = ops.eagle_prepare(
            layer_idx=0,
            **sizes,
            sequence_lengths=lengths,
            context_lengths=counts,
            input_ids=input_ids,
            chunked_context_next_tokens=torch.full_like(counts, -1),
            accepted_tokens=accepted.accepted_tokens,
            accepted_lens=accepted.accepted_lens,
            accepted_path_ids=accepted.accepted_path_ids,
            prev_draft_lens=draft_lens,
            prev_draft_paths=paths,
            input_gen_tokens=input_ids[is_generating[target.request]],
            input_spec_decoding_generation_lengths=counts[is_generating],
        )
        target.commit(first.hidden_states_indices[: first.context_lengths.sum()])
        draft_tokens, draft_lens, paths = draft_trees(draft, first, paths, tree, sizes)

        roots, counts = first.output_ids[first.context_lengths.cumsum(0) - 1], draft_lens + 1
        request, node = requests_and_places(counts)
        input_ids = torch.cat([roots[:, None], draft_tokens], 1)[request, node]
        sees, lengths = ancestry(paths)[request, node], first.sequence_lengths + counts
        logits = target(input_ids, first.sequence_lengths[request] + sees.sum(1) - 1, counts, sees)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="distilbert/distilgpt2")
    names, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(names.target)
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name).to(device)
        for name in (names.target, names.draft)
    )
    prompts = tokenizer(["A compiler is a program that", "The river rose all night, and"]).input_ids
    for name, tree in {"static": STATIC, "dynamic": DYNAMIC}.items():
        outputs, yields = generate(target, draft, prompts, tree, new_tokens=32)
        print(f"{name} tree: {yields.float().mean():.2f} tokens for each call of the target")
        for prompt, output in zip(prompts, outputs, strict=True):
            print(f"  {tokenizer.decode(prompt + output)!r}")


if __name__ == "__main__":
    main()
