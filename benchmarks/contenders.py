"""Whole models with random weights, and the ways to run them that `benchmarks.models` compares."""

import contextlib
import functools
import os
import statistics
import time
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import moefuse
from moefuse.cli.models import build_model
from moefuse.timing import capture, race
from moefuse.torch_internals import occupy_gpu

DEVICE = "cuda"
# With these ranges of the weights, the experts make up about a third of the last hidden state.
MODELS = {
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe",
        num_hidden_layers=48,
        vocab_size=151936,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        initializer_range=0.033,
    ),
    "gpt-oss-20b": dict(
        model_type="gpt_oss",
        num_hidden_layers=24,
        vocab_size=201088,
        hidden_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        sliding_window=128,
        intermediate_size=2880,
        num_local_experts=32,
        num_experts_per_tok=4,
        initializer_range=0.013,
    ),
}
PROMPT_TOKENS, NEW_TOKENS = 128, 64
PREFILL_TOKENS = {1: 1024, 32: 128}  # in each sequence, by batch
CHECKED_LOGITS = 512  # of each token's
SECONDS_OF_TIMING = 0.5

EAGER, INDUCTOR, MOEFUSE = "eager", "Inductor", "moefuse"
INDUCTOR_BEST, MOEFUSE_BEST = "Inductor, best", "moefuse, best"
MOEFUSE_EAGER = "moefuse, default cache"
GENERATE, PREFILL = "generate, tokens/s", "prefill, tokens/s"
STEP = "one decode step on the GPU, µs"
TUNING = {"coordinate_descent_tuning": True}


class Job(NamedTuple):
    model: str
    depth: float
    task: str
    batch: int
    contender: str


def make_model(name, depth, device):
    fields = dict(MODELS[name])
    fields["num_hidden_layers"] = max(1, round(depth * fields["num_hidden_layers"]))
    config = transformers.AutoConfig.for_model(**fields)
    return build_model(config, torch.bfloat16, device).requires_grad_(False)


def random_weights(name, depth):
    """Each token's embedding outweighs what attention adds, so tokens choose different experts."""
    torch.manual_seed(0)
    model = make_model(name, depth, DEVICE)
    model.get_input_embeddings().weight.normal_()
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _cpu_seconds():
    return sum(os.times()[:4])  # with children, such as ptxas


def _median_seconds(call):
    times = []
    while sum(times) < SECONDS_OF_TIMING:
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Entry:
    """One job: a model of its own, on weights that others use too."""

    def __init__(self, job):
        self.job, self.model = job, make_model(job.model, job.depth, "meta")
        self.seconds_in_moefuse = 0.0

    def random_ids(self, *shape):
        generator = torch.Generator().manual_seed(sum(shape))
        return torch.randint(self.model.config.vocab_size, shape, generator=generator).to(DEVICE)

    def _counted(self, function):
        def counted(*args, **kwargs):
            began = time.process_time()
            result = function(*args, **kwargs)
            self.seconds_in_moefuse += time.process_time() - began
            return result

        return counted

    def compile_with_moefuse(self, **keywords):
        return self._counted(moefuse.compile)(self.model, **keywords)

    def later_calls(self):
        """Whatever else is slow the first time, such as recording a CUDA graph."""
        self.call()

    def warm_up(self, weights):
        """Gives logits to check, the first call's CPU seconds, and those in moefuse's passes."""
        for name, tensor in weights.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, tensor)
        began = _cpu_seconds()
        passes = self._counted(moefuse.backend.fuse_layers)
        with mock.patch.object(moefuse.backend, "fuse_layers", passes):
            logits = self.first_call()
        seconds = _cpu_seconds() - began
        self.later_calls()
        torch.cuda.empty_cache()
        return logits.float().cpu().numpy(), seconds, self.seconds_in_moefuse


class Prefill(Entry):
    def first_call(self):
        batch, contender = self.job.batch, self.job.contender
        compiled = {
            EAGER: lambda: self.model,
            INDUCTOR: lambda: torch.compile(self.model),
            MOEFUSE: self.compile_with_moefuse,
        }[contender]()
        self.ids = self.random_ids(batch, PREFILL_TOKENS[batch])
        self.call = functools.partial(compiled, self.ids, use_cache=False, logits_to_keep=1)
        return self.call().logits[:, -1, :CHECKED_LOGITS]

    def measure(self):
        contender, tokens = self.job.contender, self.ids.numel()
        yield PREFILL, contender, tokens / _median_seconds(self.call)
        if contender != EAGER:
            graph = capture([self.call]).graph
            yield PREFILL, f"{contender}, best", tokens / _median_seconds(graph.replay)


class Generate(Entry):
    def _set_up(self):
        contender, model = self.job.contender, self.model
        if contender == MOEFUSE:
            self.compile_with_moefuse()
        elif contender == MOEFUSE_BEST:
            self.compile_with_moefuse(options=TUNING)
        elif contender == INDUCTOR_BEST and self.job.batch == 1:
            model.generation_config.compile_config = transformers.CompileConfig(
                mode=None, options={"triton.cudagraphs": True, **TUNING}
            )
        elif contender == INDUCTOR_BEST:  # else it would decode with `batched_mm`
            model._optimize_model_for_decode = contextlib.nullcontext

    @functools.cached_property
    def cache(self):
        """One for all calls, since CUDA graphs are recorded again for a cache that has moved."""
        return transformers.StaticCache(self.model.config, max_cache_len=PROMPT_TOKENS + NEW_TOKENS)

    def call(self, static=True, **changes):
        settings = dict(use_cache=True, max_new_tokens=NEW_TOKENS)
        if static and self.job.contender != EAGER:
            self.cache.reset()
            settings["past_key_values"] = self.cache
        return self.model.generate(self.ids, do_sample=False, **settings | changes)

    def first_call(self):
        """Each contender is made to continue with the same tokens, so their logits compare."""
        self._set_up()
        self.ids, logits = self.random_ids(self.job.batch, PROMPT_TOKENS), []
        forced = self.random_ids(NEW_TOKENS, self.job.batch, 1)

        def force(_, scores):
            logits.append(scores[:, :CHECKED_LOGITS].clone())
            return scores.scatter(1, forced[len(logits) - 1], torch.inf)

        self.call(logits_processor=[force])
        return torch.cat(logits)

    def later_calls(self):
        self.call()
        if self.job.contender == MOEFUSE:
            self.call(static=False)

    def _step_microseconds(self):
        """The GPU is kept busy until the host has launched the step, so its time is not counted."""
        step, events = self.model.get_compiled_call(self.model.generation_config.compile_config), []

        def timed_step(**inputs):
            events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            occupy_gpu(cycles=10_000_000)
            events[-1][0].record()
            outputs = step(**inputs)
            events[-1][1].record()
            return outputs

        with mock.patch.object(self.model, "get_compiled_call", lambda _: timed_step):
            self.call(max_new_tokens=16)
        torch.cuda.synchronize()
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)

    def _experts_hit(self):
        """By one layer's decode step, on average."""
        counts = []

        def count(_, given):
            if len(given[1]) == self.job.batch:
                counts.append(len(given[1].unique()))

        with contextlib.ExitStack() as hooks:
            for layer in self.model.model.layers:
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(count))
            self.call(max_new_tokens=8)
        return statistics.mean(counts)

    def measure(self):
        contender, batch = self.job.contender, self.job.batch
        yield GENERATE, contender, batch * NEW_TOKENS / _median_seconds(self.call)
        if contender == EAGER:
            x = self.model.get_input_embeddings()(self.ids[:, :1])
            yield STEP, "the head alone", race({0: capture([lambda: self.model.lm_head(x)])})[0]
            yield "experts that a decode step reads in each layer", EAGER, self._experts_hit()
        else:
            yield STEP, contender, self._step_microseconds()
        if contender == MOEFUSE:
            uncompiled = functools.partial(self.call, static=False)
            yield GENERATE, MOEFUSE_EAGER, batch * NEW_TOKENS / _median_seconds(uncompiled)


TASKS = {"generate": Generate, "prefill": Prefill}


def contenders_for(task, batch):
    """Those that need a compile of their own. Tuning pays where a product has a single row."""
    if task == "prefill":
        return [INDUCTOR, MOEFUSE]
    return [INDUCTOR, INDUCTOR_BEST, MOEFUSE, *([MOEFUSE_BEST] if batch == 1 else [])]
