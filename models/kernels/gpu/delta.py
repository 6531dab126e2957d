"""The gated delta-net: its convolution, its recurrence and its output gate.

A program of the recurrence keeps some columns of one head's memory in registers, and takes its
run's tokens one by one.
"""

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels import delta, delta_slots
from foveate.models.kernels.datatypes import Activation
from foveate.models.kernels.delta import Decay, GateActivation, RecurrentCache, StateBatch
from foveate.models.kernels.gpu.launch import ceil_div, power_of_two, rows_per_program
from foveate.models.kernels.gpu.rowwise import activated

_PREVIOUS_TOKEN = tl.constexpr(delta_slots.PREVIOUS_TOKEN)
_L2_EPS = tl.constexpr(delta.L2_EPS)
_MAX_COLUMNS = 1024
_MEMORY_COLUMNS = 32


@triton.jit
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, cache: tl.tensor, reads: tl.tensor, writes: tl.tensor,
    out: tl.tensor, channels: tl.tensor,
    TAPS: tl.constexpr, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < channels
    write = tl.load(writes + token)
    total = tl.zeros((COLUMNS,), tl.float32)
    at = token  # goes back as far as the run's first token
    for lag in tl.static_range(TAPS):
        read = tl.load(reads + at)
        behind = lag - (token - at)  # how far this input lies before the run
        fresh = tl.load(x + at * channels + column, inside & (behind == 0), 0.0)
        row = (read + 1) * (TAPS - 1) - behind
        cached = tl.load(cache + row * channels + column, inside & (behind > 0) & (read >= 0), 0.0)
        values = fresh.to(tl.float32) + cached.to(tl.float32)
        tap = tl.load(weight + (TAPS - 1 - lag) * channels + column, inside, 0.0)
        total += values * tap.to(tl.float32)
        if lag < TAPS - 1:
            row = (write + 1) * (TAPS - 1) - 1 - lag
            tl.store(cache + row * channels + column, values, inside & (write >= 0))
        at -= (read == _PREVIOUS_TOKEN).to(tl.int64)
    tl.store(out + token * channels + column, activated(total, ACTIVATION), inside)


def causal_conv(
    x: Tensor, weight: Tensor, activation: Activation, cache: RecurrentCache, batch: StateBatch
) -> Tensor:
    tokens, channels = x.shape
    out = x.new_empty(tokens, channels)
    columns = min(power_of_two(channels), _MAX_COLUMNS)
    inputs = cache.inputs if len(weight) > 1 else out  # an empty tensor has no address
    conv_kernel[(tokens, ceil_div(channels, columns))](
        x.contiguous(), weight, inputs, batch.reads, batch.writes, out, channels,
        len(weight), activation, columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def delta_rule_kernel(
    qkv: tl.tensor, gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, cache: tl.tensor,
    reads: tl.tensor, writes: tl.tensor, starts: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.load(starts + tl.program_id(0))
    end = tl.load(starts + tl.program_id(0) + 1)
    read = tl.load(reads + start, start < end, _PREVIOUS_TOKEN)
    if read == _PREVIOUS_TOKEN:  # an empty chunk, or part of an earlier chunk's run
        return
    while tl.load(reads + end, end < tokens, 0) == _PREVIOUS_TOKEN:
        end += 1

    head = tl.program_id(1)
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key = row < KEY_SIZE
    in_value = column < VALUE_SIZE
    inside = in_key[:, None] & in_value[None, :]
    tile = cache + (head * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    memory = tl.load(tile + read * (HEADS * KEY_SIZE * VALUE_SIZE), inside & (read >= 0), 0.0)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    key_offsets = head // (HEADS // KEY_HEADS) * KEY_SIZE + row
    value_offsets = head * VALUE_SIZE + column
    for token in range(start, end):
        source = qkv + token * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
        query = tl.load(source + key_offsets, in_key, 0.0).to(tl.float32)
        key = tl.load(source + KEY_HEADS * KEY_SIZE + key_offsets, in_key, 0.0).to(tl.float32)
        value = tl.load(source + 2 * KEY_HEADS * KEY_SIZE + value_offsets, in_value, 0.0)
        b = tl.load(gates + token * 2 * HEADS + head).to(tl.float32)
        a = tl.load(gates + (token * 2 + 1) * HEADS + head).to(tl.float32) + bias
        write = tl.load(writes + token)
        query *= tl.rsqrt((tl.sum(query * query, 0) + _L2_EPS) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_EPS)
        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
        memory *= tl.exp(-rate * softplus)
        change = (value.to(tl.float32) - tl.sum(memory * key[:, None], 0)) / (1 + tl.exp(-b))
        memory += key[:, None] * change[None, :]
        result = tl.sum(memory * query[:, None], 0)
        tl.store(out + token * (HEADS * VALUE_SIZE) + value_offsets, result, in_value)
        if write >= 0:
            tl.store(tile + write * (HEADS * KEY_SIZE * VALUE_SIZE), memory, inside)


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, cache: RecurrentCache, batch: StateBatch
) -> Tensor:
    tokens, width = qkv.shape
    _, heads, key_size, value_size = cache.memory.shape
    key_heads = (width - heads * value_size) // (2 * key_size)
    out = qkv.new_empty(tokens, heads * value_size)
    columns = min(power_of_two(value_size), _MEMORY_COLUMNS)
    delta_rule_kernel[(len(batch.starts) - 1, heads, ceil_div(value_size, columns))](
        qkv.contiguous(), gates.contiguous(), *decay, cache.memory, *batch, out, tokens,
        heads, key_heads, key_size, value_size, power_of_two(key_size), columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    x: tl.tensor, gates: tl.tensor, residual: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor,
    SILU: tl.constexpr, PER_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    at = row * width + column
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if gates is not None:
        if PER_ROW:
            logits = tl.load(gates + row, row < rows, 0.0).to(tl.float32)
        else:
            logits = tl.load(gates + at, inside, 0.0).to(tl.float32)
        values /= 1 + tl.exp(-logits)
        if SILU:
            values *= logits
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, values, inside)


def gate(
    x: Tensor,
    gates: Tensor | None,
    activation: GateActivation = "sigmoid",
    residual: Tensor | None = None,
) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    columns = min(power_of_two(width), _MAX_COLUMNS)
    block_rows = rows_per_program(columns)
    per_row = gates is not None and gates.shape[1] == 1
    gate_kernel[(ceil_div(rows, block_rows), ceil_div(width, columns))](
        *(None if part is None else part.contiguous() for part in (x, gates, residual)),
        out, rows, width, activation == "silu", per_row, block_rows, columns, num_warps=8,
    )  # fmt: skip
    return out
