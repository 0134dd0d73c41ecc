"""`moefuse.speculate` gives what `generate` gives."""

import peft
import pytest
import torch
import transformers

from tests import checkpoints
from tests.speculation import assert_same, blurred, language_model, plain, prompts, speculated
from tests.support import DEVICE, error

pytestmark = pytest.mark.usefixtures("by_definition")

WINDOWS = dict(num_hidden_layers=2, sliding_window=4)
FAMILIES = {
    "gpt2": {},
    "llama": dict(attention="eager"),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=32, init_std=0.3),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48),
    "mixtral": dict(num_local_experts=4, **WINDOWS),
    "gemma3_text": dict(layer_types=["sliding_attention", "full_attention"], **WINDOWS),
}


@pytest.fixture
def pair():
    model = language_model()
    return model, blurred(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_is_the_models_own(family):
    model = language_model(family, **FAMILIES[family])
    draft = blurred(model, 0.2)
    assert_same(model, draft, prompts(5), num_draft_tokens=1)
    rounds = assert_same(model, draft, prompts(7, 1, 3, 6, 2, 7)).rounds.tolist()
    assert min(rounds) < max(rounds) and min(rounds) < 14


@pytest.mark.parametrize("sampling", [{}, dict(do_sample=True, temperature=0.8, top_p=0.9)])
@pytest.mark.parametrize("more", [{}, dict(repetition_penalty=1.5), dict(output_scores=True)])
def test_a_model_accepts_its_own_drafts(sampling, more):
    model = language_model()
    output = speculated(model, model, prompts(6, 1, 3), max_new_tokens=20, **sampling, **more)
    assert output.new_tokens.tolist() == [20] * 3
    assert output.rounds.tolist() == [4] * 3


@pytest.mark.parametrize("more", [{}, dict(repetition_penalty=1.4), dict(min_p=0.2)])
def test_sampled_output_follows_the_target(more):
    vocabulary, new, count = 5, 3, 3000
    model, draft = (language_model(vocab_size=vocabulary, initializer_range=0.15) for _ in "ab")
    prompt = torch.tensor([[1, 3]], device=DEVICE)
    settings = dict(do_sample=True, temperature=0.8, top_k=4, **more)

    def probabilities(source):
        """Of each continuation, by transformers' own processors."""
        ids, joint = prompt, torch.ones(1, device=DEVICE)
        for _ in range(new):
            inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
            scored = dict(max_new_tokens=1, return_dict_in_generate=True, output_scores=True)
            scores = plain(source, inputs, **scored, **settings).scores[0]
            joint = (joint[:, None] * scores.softmax(-1)).flatten()
            tails = torch.arange(vocabulary, device=DEVICE).repeat(len(ids))[:, None]
            ids = torch.cat([ids.repeat_interleave(vocabulary, 0), tails], 1)
        return joint

    sizes = dict(max_new_tokens=new, num_draft_tokens=2, num_return_sequences=count)
    output = speculated(model, draft, {"input_ids": prompt}, **sizes, **settings)
    digits = vocabulary ** torch.arange(new - 1, -1, -1, device=DEVICE)
    seen = (output.sequences[:, 2:] * digits).sum(1).bincount(minlength=vocabulary**new)

    def fits(joint):
        """Pearson's test, to four standard deviations, with the rare cells as one."""
        is_common = joint * count >= 5
        cells = [
            torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (seen, joint * count)
        ]
        statistic = ((cells[0] - cells[1]) ** 2 / cells[1].clamp(min=1)).sum()
        return statistic < len(cells[0]) + 4 * (2 * len(cells[0])) ** 0.5

    expected = probabilities(model)
    assert not seen[expected == 0].any()
    assert fits(expected)
    assert not fits(0.8 * expected + 0.2 * probabilities(draft))


def test_output_stops_at_an_accepted_end_of_sequence():
    model, inputs = language_model(), prompts(4)
    first, second = plain(model, inputs)[0, 4:6].tolist()
    assert first != second
    output = assert_same(model, model, inputs, num_draft_tokens=5, eos_token_id=second)
    assert output.sequences[0, 4:].tolist() == [first, second]
    assert output.rounds.tolist() == [1]


@pytest.mark.parametrize("more", [{}, dict(no_repeat_ngram_size=2)])
def test_each_request_ends_at_its_own_stop_token_and_is_padded(pair, more):
    inputs = prompts(6, 2, 4, 5)
    ends = [int(inputs["input_ids"][0, -1]), *range(10, 20)]  # one in a prompt ends nothing
    output = assert_same(*pair, inputs, eos_token_id=ends, pad_token_id=7, **more)
    assert len(set(output.new_tokens.tolist())) > 1
    assert output.sequences.shape[1] == 6 + output.new_tokens.max()


class Rotating(transformers.LogitsProcessor):
    """It counts its calls, and treats each request differently."""

    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        rows = torch.arange(len(scores), device=scores.device)
        return scores.scatter(1, ((rows + self.calls) % scores.shape[1])[:, None], 4.0)


class Rising(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -4:].diff() > 0).all(1)


SETTINGS = {
    "one token": lambda: dict(max_new_tokens=1),
    "max_length": lambda: dict(max_new_tokens=None, max_length=13),
    "chunks": lambda: dict(prefill_chunk_size=4),
    "no cache": lambda: dict(use_cache=False),
    "static cache": lambda: dict(cache_implementation="static"),
    "penalty": lambda: dict(repetition_penalty=3.0),
    "reward": lambda: dict(repetition_penalty=0.2),
    "reward after the prompt": lambda: dict(
        logits_processor=[transformers.RepetitionPenaltyLogitsProcessor(0.2, 6)]
    ),
    "min_new_tokens": lambda: dict(min_new_tokens=6, eos_token_id=list(range(1, 40))),
    "min_length": lambda: dict(min_length=9, eos_token_id=list(range(1, 40))),
    "suppressed": lambda: dict(suppress_tokens=list(range(0, 80, 2))),
    "forced end": lambda: dict(forced_eos_token_id=9, begin_suppress_tokens=list(range(50))),
    "prefixes": lambda: dict(prefix_allowed_tokens_fn=lambda row, ids: range(row, 64, len(ids))),
    "processor": lambda: dict(logits_processor=[Rotating()]),
    "criterion": lambda: dict(stopping_criteria=[Rising()]),
    "criterion and end": lambda: dict(stopping_criteria=[Rising()], eos_token_id=5),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_act_as_in_generate(pair, name):
    inputs = prompts(6, 2, 4)
    output = speculated(*pair, inputs, return_dict_in_generate=False, **SETTINGS[name]())
    assert output.tolist() == plain(pair[0], inputs, **SETTINGS[name]()).tolist()


def test_scores_and_logits_are_returned(pair):
    inputs = prompts(6, 2)
    asked = dict(output_scores=True, output_logits=True, repetition_penalty=2.0)
    ours = speculated(*pair, inputs, **asked)
    theirs = plain(pair[0], inputs, return_dict_in_generate=True, **asked)
    for name in ("scores", "logits"):
        assert error(torch.stack(ours[name]), torch.stack(theirs[name])) < 1e-4


class Collector(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("lengths", [(4,), (4, 2)])
def test_a_streamer_and_an_assistant_are_honoured(pair, lengths):
    (model, draft), inputs, ours, theirs = pair, prompts(*lengths), Collector(), Collector()
    speculated(model, None, inputs, assistant_model=draft, streamer=ours)
    plain(model, inputs, streamer=theirs)
    assert ours == theirs and len(ours) == 16


@pytest.mark.parametrize("vocabulary", [40, 80])
def test_a_draft_may_have_another_vocabulary_and_fewer_positions(vocabulary):
    model, draft = language_model(), language_model("gpt2", vocab_size=vocabulary, n_positions=5)
    assert_same(model, draft, prompts(7, 2))
    sampled = speculated(model, draft, prompts(7, 2), do_sample=True, top_k=0).sequences
    assert 40 <= sampled[:, 7:].max() < 64


def test_a_target_is_used_to_its_last_position_and_no_further():
    model, inputs = language_model("gpt2", n_positions=16), prompts(7, 3)
    assert_same(model, model, inputs, max_new_tokens=10)
    with pytest.raises(ValueError, match=r"has 16 positions.*need 17"):
        speculated(model, model, inputs, max_new_tokens=11)
    rotary = language_model(max_position_embeddings=8)
    assert_same(rotary, rotary, inputs)


def test_a_call_leaves_nothing_that_spoils_the_next(pair):
    model, inputs = pair[0], prompts(3, 2)
    weight = model.model.layers[0].self_attn.v_proj.weight
    kept = weight.clone()
    weight.fill_(torch.nan)
    with torch.inference_mode():
        assert speculated(*pair, prompts(30, 9)).sequences.max() < 64
    weight.copy_(kept)
    assert_same(*pair, inputs)


def on_device(rows):
    return torch.tensor(rows, device=DEVICE)


REFUSED = {
    "needs one draft": lambda: dict(draft_model=None),
    "must be a transformers model": lambda: dict(draft_model="gpt2"),
    "num_draft_tokens must be": lambda: dict(num_draft_tokens=0),
    "beam search": lambda: dict(num_beams=2),
    "second source of drafts": lambda: dict(prompt_lookup_num_tokens=2),
    "past_key_values": lambda: dict(past_key_values=transformers.DynamicCache()),
    "output_hidden_states": lambda: dict(output_hidden_states=True),
    "inputs_embeds": lambda: dict(inputs_embeds=torch.zeros(1, 3, 32, device=DEVICE)),
    "pad on the left": lambda: dict(attention_mask=on_device([[1, 1, 0]])),
    "position_ids": lambda: dict(position_ids=on_device([[4, 5, 6]])),
    "synced_gpus": lambda: dict(synced_gpus=True),
    "backend 'eager'": lambda: dict(compile_config=transformers.CompileConfig(backend="eager")),
    "on one device": lambda: dict(draft_model=language_model().to("meta")),
    "flex_attention": lambda: dict(draft_model=language_model(attention="flex_attention")),
    "MambaForCausalLM": lambda: dict(draft_model=language_model("mamba")),
    "BloomForCausalLM": lambda: dict(draft_model=language_model("bloom")),
    "chunked_attention": lambda: dict(draft_model=language_model(attention_chunk_size=4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_named(pair, message):
    with pytest.raises((TypeError, ValueError), match=message):
        speculated(*pair, {"input_ids": on_device([[1, 2, 3]])}, **REFUSED[message]())


def test_a_learnt_prompt_is_refused(pair):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt learning"):
        speculated(peft.get_peft_model(pair[0], config), pair[1], prompts(3))


@pytest.mark.checkpoint
@pytest.mark.parametrize("texts", [slice(1), slice(None)])
def test_gpt2_with_distilgpt2(texts):
    model, draft = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        for name in (checkpoints.TARGET, checkpoints.DRAFT)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.TARGET, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    openings = ["The history of the railway begins with", "Rain", "She opened the door and"]
    inputs = tokenizer(openings[texts], padding=True, return_tensors="pt").to(DEVICE)
    output = assert_same(model, draft, inputs, max_new_tokens=40)
    assert output.new_tokens.sum() > 2 * output.rounds.sum()
    assert assert_same(model, model, inputs, max_new_tokens=40).rounds.max() <= 9
