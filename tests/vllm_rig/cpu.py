"""vLLM's CPU platform, with the calls that its CUDA wheel has no code for written in torch.

They cover greedy decoding, with plain or latent attention and no draft tokens.
"""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchOnlyPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86, vLLM insists on Triton for CPUs

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]


def _write_cache(key, value, key_cache, value_cache, slots, *unused, **others):
    """A cache is [blocks, heads, tokens of a block, head size]."""
    size, live = key_cache.shape[2], slots >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[live] // size, :, slots[live] % size] = new[: len(slots)][live]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **others):
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        blocks = others["block_table"][request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        queries = query[start:end].transpose(0, 1).float()
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=others["scale"], enable_gqa=True
        ).transpose(0, 1)


def _attend_to_latents(output, queries, cache, scale, block_tables, lengths):
    """One token of each request. A value is the start of its key."""
    for request, length in enumerate(lengths.tolist()):
        keys = cache[block_tables[request].long()].flatten(0, -2)[:length].float()
        shares = (scale * queries[request].float() @ keys.T).softmax(-1)
        output[request] = shares @ keys[:, : output.shape[-1]]


def _route(weights, ids, unused, logits, renormalize=False, **others):
    top, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)
    ids.copy_(chosen)


def _spans(requests, starts):
    """Each request's row in the batch, its slot, and the range of its tokens."""
    for row, slot in enumerate(requests.tolist()):
        yield row, slot, int(starts[row]), int(starts[row + 1])


def gather_block_table_cpu(table, out, requests, counts, rows):
    for row, slot in enumerate(requests.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


def compute_slot_mapping_cpu(table, out, requests, starts, positions, size, enabled, padding):
    out.fill_(padding)
    for _, slot, start, end in _spans(requests, starts):
        own = positions[start:end]
        out[start:end] = table[slot, own // size] * size + own % size


def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, done):
    for _, slot, start, end in _spans(requests, starts):
        if done[slot] < prompt_lengths[slot]:
            ids[start:end] = tokens[slot, done[slot] :][: end - start]


def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in _spans(requests, starts):
        positions[start:end] = done[slot] + torch.arange(end - start)
        lengths[row] = done[slot] + end - start


def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompts, *unused):
    for row, slot, _, end in _spans(requests, starts):
        if lengths[row] > prompts[slot]:
            ids[end - 1] = last[slot]
    return starts[1 : len(requests) + 1].long() - 1


def gumbel_sample_cpu(logits, *unused):
    return logits.argmax(-1)


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, done, tokens):
    spans = _spans(requests, starts)
    return torch.cat([tokens[x, done[x] + 1 :][: end - start] for _, x, start, end in spans]).long()


def post_update_cpu(requests, done, last, bins, sampled, made, rejected, starts, tokens, totals):
    for row, slot, start, end in _spans(requests, starts):
        if slot >= 0:
            done[slot] += end - start - rejected[row]
            if made[row]:
                last[slot] = tokens[slot, totals[slot]] = sampled[row, 0]
                totals[slot] += 1


def replace_compiled_calls():
    from vllm import _cpu_ops, _custom_ops

    def nothing(*arguments, **keywords):
        return None

    operators = {name: x for name, x in globals().items() if name.endswith("_cpu")}
    unneeded = ("apply_logit_bias_cpu", "cpu_attn_has_isa", "init_cpu_memory_env", "silu_and_mul")
    for name, function in (operators | dict.fromkeys(unneeded, nothing)).items():
        setattr(torch.ops._C, name, function)
    _cpu_ops.cpu_attn_get_scheduler_metadata = nothing
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    _cpu_ops.mla_decode_kvcache_cpu = _attend_to_latents
    _custom_ops.topk_softmax = _route
    torch.cuda.Event = mock.Mock  # some models make these on any platform
