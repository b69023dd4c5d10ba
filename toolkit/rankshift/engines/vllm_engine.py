"""The `vllm` rollout engine: one engine inside the rank, for as long as the rank lives.

The workarounds below are for the versions of vLLM that `config/engines.py` names.
`vllm_preflight.py` lists the private names that they need.
"""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

# vLLM reads these when it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
# 0.36 would rather load in place, where `requiring_every_matrix` cannot see what is missing.
os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")

import torch
import torch.distributed as dist
from vllm import EngineArgs, LLMEngine, envs
from vllm import SamplingParams as VllmParams
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from rankshift.config.learning import RolloutConfig
from rankshift.device import Device
from rankshift.engines import vllm_cpu, vllm_images
from rankshift.engines.engine import (
    Completion,
    Decode,
    Progress,
    Request,
    RequestSlot,
    Seed,
    Work,
    default_params,
)
from rankshift.engines.vllm_arguments import engine_arguments, leaves_tokens_out
from rankshift.engines.vllm_check import check_weights, requiring_every_matrix
from rankshift.engines.vllm_weights import as_in_a_checkpoint
from rankshift.errors import JobError, first_line
from rankshift.models.module import Model
from rankshift.models.routing import pack
from rankshift.models.weights import Weights
from rankshift.processes import launched_rank
from rankshift.samples.task import sample_seeds

_CACHE_ROOT = Path(envs.VLLM_CACHE_ROOT)


@dataclasses.dataclass
class _Running:
    request: Request
    prompt: dict[str, Any]
    """The request's prompt in vLLM's form."""
    number: int
    versions: list[Any] = dataclasses.field(default_factory=list)
    """The version of each token that it had when the weights last changed."""


@contextmanager
def _same_threads() -> Iterator[None]:
    """Restore torch's thread count after a call into vLLM.

    The count decides a CPU's bits, and the speed of its share of the update.

    vLLM sets it to 1 on a GPU, and disables the setter on a CPU. With n-grams, numba sets it too.
    """
    threads = torch.get_num_threads()
    setter = torch.set_num_threads
    yield
    torch.set_num_threads = setter
    if torch.get_num_threads() != threads:
        setter(threads)


def _start(arguments: dict[str, Any], device: Device) -> Any:
    try:
        # Without a context, a GPU reads only 2,048 tokens of prompts at a time.
        context = UsageContext.LLM_CLASS if device.is_gpu else None
        settings = EngineArgs(**arguments).create_engine_config(context)
        # Without an index here, every rank of a node would take its first GPU.
        settings.device_config.device = device.torch
        with _same_threads():
            return LLMEngine.from_vllm_config(settings, disable_log_stats=True)
    except ValueError as error:
        raise JobError(
            f"vLLM does not start: {first_line(error)} Change rollout.engine_args, or use "
            "rollout.engine=torch."
        ) from None


class VllmEngine:
    def __init__(
        self,
        model: Model,
        config: RolloutConfig,
        eos_ids: frozenset[int],
        gpu_share: float,
        decode: Decode | None = None,
    ) -> None:
        self._decode = decode
        self._model = model
        self._params = default_params(config)
        self._eos_ids = eos_ids
        warnings.filterwarnings("ignore", "`torch.distributed.reduce_op`", FutureWarning)
        arguments = engine_arguments(model, config, gpu_share)
        if dist.is_initialized():
            _join_the_cell(model.device.torch)
        # Each cell is the whole world to its vLLM, and a compiled graph holds its device's number.
        own = f"rank-{launched_rank()}-{model.device.torch}".replace(":", "")
        os.environ["VLLM_CACHE_ROOT"] = str(_CACHE_ROOT / own)
        if not model.device.is_gpu and arguments["enforce_eager"]:
            # The sampler would still spend a minute in the C++ compiler, and fail without one.
            torch.compiler.set_stance("force_eager")
        # To run a model that it lacks, vLLM rewrites transformers' class of it, which we use too.
        decoder = model.module.base_model
        decoder.do_not_compile = True
        self._decoder_class = type(decoder)
        self._original_bases = self._decoder_class.__bases__
        self._original_init = self._decoder_class.__init__
        self.llm = _start(arguments, model.device)
        if not model.device.is_gpu:
            vllm_cpu.patch_runner(self.llm.model_executor.driver_worker.worker.model_runner)
        self._logit_divisor = config.temperature if leaves_tokens_out(model, config) else 1.0
        if self._logit_divisor != 1:
            self.llm.apply_model(partial(_divide_logits, by=self._logit_divisor))
        self._version: int | None = None
        self._is_asleep = False
        self._fingerprint = 0
        self._unread_tokens = 0
        self._running: dict[str, _Running] = {}
        self._scheduler = self.llm.engine_core.engine_core.scheduler
        cache = self.llm.vllm_config.cache_config
        self.cache_tokens = cache.num_gpu_blocks * cache.block_size

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def load(self, weights: Weights) -> None:
        if weights.version == self._version:
            return
        # The cache wakes last, so that its memory is free for the load's temporary tensors.
        if self._is_asleep:
            self.llm.wake_up(["weights"])
        self._reload(weights)
        if self._is_asleep:
            self.llm.wake_up(["kv_cache"])
        not_begun = self._note_versions()
        self._version = weights.version
        self._is_asleep = False
        self.llm.abort_request(not_begun)
        if self._model.vision:
            # A reload drops the tower's results, and does not tell the scheduler.
            self.llm.reset_encoder_cache()
        for name in not_begun:
            self._send(name)

    def _reload(self, weights: Weights) -> None:
        """Give vLLM a version, and check that it computes with it."""
        (served,) = self.llm.apply_model(lambda served: served)
        if not self._model.device.is_gpu:
            vllm_cpu.forget_expert_kernels(served)
        columns: dict[str, torch.Tensor] = {}
        tensors = as_in_a_checkpoint(self._model, weights, served, columns)
        with requiring_every_matrix(served, weights.version):
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        if not self._model.device.is_gpu:
            vllm_cpu.repack_heads(served)
        self._fingerprint = check_weights(served, columns, weights)

    def _note_versions(self) -> list[str]:
        """Note the version of the tokens so far. Return the samples with none, to start anew."""
        for key, state in self.llm.output_processor.request_states.items():
            request = self._scheduler.requests[key]
            versions = self._running[state.external_req_id].versions
            # A GPU is a step ahead of what it has reported.
            count = request.num_output_tokens + request.num_output_placeholders
            versions += [self._version] * (count - len(versions))
        return [name for name, running in self._running.items() if not running.versions]

    def add(self, request: Request) -> None:
        self._unread_tokens += len(request.prompt_ids)
        prompt = vllm_images.prompt_of(request, self._model.vision, self._model.module.dtype)
        for number in range(len(request.seeds)):
            name = repr((request.key, number))
            self._running[name] = _Running(request, prompt, number)
            self._send(name)

    def _send(self, name: str) -> None:
        request = self._running[name].request
        number = self._running[name].number
        params = request.params or self._params
        settings = VllmParams(
            temperature=params.temperature / self._logit_divisor,
            top_p=params.top_p,
            top_k=params.top_k,
            seed=request.seeds[number],
            max_tokens=request.max_new_tokens,
            logprobs=0,
            logit_bias=dict.fromkeys(self._model.never_sampled, -math.inf) or None,
            detokenize=False,
            # Our list alone says what ends a sample.
            ignore_eos=True,
            stop_token_ids=sorted(self._eos_ids),
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=len(request.prompt_ids) - 1,
        )
        # The salt keeps a prompt from hitting what older weights have left in the prefix cache.
        prompt = self._running[name].prompt | {"cache_salt": f"v{self._version}"}
        self.llm.add_request(name, prompt, settings)

    def step(self) -> Progress:
        read = self._unread_tokens
        self._unread_tokens = 0
        lengths = [request.num_computed_tokens for request in self._scheduler.running]
        with _same_threads():
            outputs = self.llm.step()
        finished = {}
        for output in outputs:
            for own in output.outputs:
                routes = [own.routed_experts]
                slot, sample = self._leave(output.request_id, own.token_ids, own.logprobs, routes)
                finished[slot] = sample
        finished |= self._abort(filter(self._is_past_a_stop, self._states()))
        if read:
            return Progress(finished, Work(prompt_tokens=read))
        work = Work(decode_steps=1, decode_rows=len(lengths), context_tokens=sum(lengths))
        return Progress(finished, work)

    def take_back(self) -> dict[RequestSlot, tuple[Completion, Seed]]:
        seeds = {
            (each.request.key, each.number): each.request.seeds[each.number]
            for each in self._running.values()
        }
        taken = {}
        for slot, sample in self._abort(self._states()).items():
            seed = seeds[slot]
            if sample.ids:
                # Its generator cannot travel, and the same seed would draw the same numbers again.
                seed = sample_seeds(seed, (len(sample.ids),), 1)[0]
            taken[slot] = (sample, seed)
        return taken

    def _states(self) -> Iterable[Any]:
        """vLLM's own record of each running sample."""
        return self.llm.output_processor.request_states.values()

    def _is_past_a_stop(self, state: Any) -> bool:
        request = self._running[state.external_req_id].request
        return request.is_past_a_stop(state.detokenizer.output_token_ids, self._decode)

    def _abort(self, states: Iterable[Any]) -> dict[RequestSlot, Completion]:
        """Take these samples out of vLLM, with what they have so far."""
        taken = {}
        names = []
        for state in states:
            ids = state.detokenizer.output_token_ids
            steps = state.logprobs_processor.logprobs
            names.append(state.external_req_id)
            slot, sample = self._leave(names[-1], ids, steps, state.routed_experts_chunks)
            taken[slot] = sample
        if names:
            self.llm.abort_request(names)
        return taken

    def _leave(
        self, name: str, ids: Sequence[int], steps: Any, routes: list[Any]
    ) -> tuple[RequestSlot, Completion]:
        """Take a sample off the running ones, and return its slot and its completion."""
        running = self._running.pop(name)
        logprobs = [step[token].logprob for token, step in zip(ids, steps, strict=True)]
        if not all(map(math.isfinite, logprobs)):
            raise JobError(
                "vLLM's logits are not finite. Lower train.learning_rate, or check "
                "rollout.engine_args."
            )
        versions = (running.versions + [self._version] * len(ids))[: len(ids)]
        ended = bool(ids) and ids[-1] in self._eos_ids
        sample = Completion(list(ids), logprobs, versions, ended=ended)
        routing = self._model.routing
        if routing.replays:
            experts = []
            for part in routes:
                if part is not None:
                    experts += [pack(row[routing.layers]) for row in part]
            sample.experts = (experts + [b""] * len(ids))[: len(ids)]
        return (running.request.key, running.number), sample

    def sleep(self) -> None:
        # Level 2 drops the weights, so the next load is a full one even for the same version.
        self.llm.sleep(level=2)
        self._version = None
        self._is_asleep = True

    def fingerprint(self) -> int:
        return self._fingerprint

    def close(self) -> None:
        """Shut vLLM down. It destroys torch's default group, and with it every other of torch's."""
        # On CUDA, freeing what sleep has unmapped would unmap it a second time.
        if self._is_asleep:
            self.llm.wake_up()
        self.llm.engine_core.shutdown()
        kind = self._decoder_class
        if kind.__bases__ != self._original_bases:
            kind.__bases__ = self._original_bases
            kind.__init__ = self._original_init
            del kind.__call__


def _join_the_cell(device: torch.device) -> None:
    """Tell vLLM this rank's place in its cell, which is torch's default group already.

    vLLM cuts that group into engines of neighbouring ranks. They must all start together, since
    they make their groups and agree on the cache's size. After that, none waits for another.
    """
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(device.index or 0))
    # On a CPU, all engines of a host would give their shared memory one name. They use gloo.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def _divide_logits(served: Any, by: float) -> None:
    """Have the model apply the temperature, since raw log-probabilities ignore the sampler's."""
    compute_logits = served.compute_logits
    served.compute_logits = lambda *args, **kwargs: compute_logits(*args, **kwargs).float() / by
