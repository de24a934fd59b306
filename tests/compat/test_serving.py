"""The vLLM and torch_npu adapters."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import close, plain_conv, refused

from convsmith.compat import npu, vllm

ints = torch.tensor


def offsets_of(lengths):
    return ints([0, *lengths]).cumsum(0).int()


def npu_by_the_book(x, weight, pool, lengths, table, computed, accepted, size, pangu, residual):
    """The operator's seven steps, one request at a time. `table` has two axes for prefix caching."""
    history, columns, outputs = len(weight) - 1, pool.shape[1], []
    for r, (tokens, n) in enumerate(zip(x.split(lengths), computed, strict=True)):
        first, last, initial = blocks_of(n, len(tokens), size)
        source, target = (
            (table[r][initial], table[r][last]) if table.dim() == 2 else (table[r], table[r])
        )
        if source == -1:
            outputs.append(torch.zeros_like(tokens))
            continue
        past = pool[source, : history + accepted[r] - 1 if accepted else columns].clone()
        past = past if n else torch.zeros_like(past[:history])
        u = torch.cat([past, tokens])
        z = sum(
            weight[k].double() * u[len(past) - history + k :][: len(tokens)].double()
            for k in range(len(weight))
        )
        z[: max(history - n, 0) * pangu] = 0
        outputs.append(z + tokens.double() * residual)
        kept = min(columns, len(u))
        pool[target, columns - kept :] = u[len(u) - kept :]
        for j in range(first, last) if table.dim() == 2 else ():
            end = len(past) + size * ((n + len(tokens) - 1) // size) - n - (last - 1 - j) * size
            pool[table[r][j], columns - history :] = u[end - history : end]
    return torch.cat([output.double() for output in outputs])


def blocks_of(computed, length, size):
    return computed // size, max(computed + length - 1, 0) // size, max(computed - 1, 0) // size


def check_npu(
    dtype,
    lengths,
    columns,
    table,
    computed,
    accepted=None,
    size=128,
    pangu=True,
    residual=True,
    cube=False,
    channels=128,
):
    x, weight = torch.randn(sum(lengths), channels).to(dtype), torch.randn(3, channels).to(dtype)
    pool = torch.randn(int(table.max()) + 3, columns, channels).to(dtype)
    after = pool.clone()
    want = npu_by_the_book(
        x, weight, after, lengths, table, computed, accepted, size, pangu, residual
    )
    options = {
        "query_start_loc": None if cube else offsets_of(lengths),
        "cache_indices": table,
        "num_computed_tokens": ints(computed),
        "num_accepted_tokens": ints(accepted) if accepted else None,
        "residual_connection": int(residual),
        "conv_mode": "pangu" if pangu else "default",
        "block_size": size,
    }
    if table.dim() == 2:
        names = (
            "block_idx_first_scheduled_token",
            "block_idx_last_scheduled_token",
            "initial_state_idx",
        )
        options |= zip(
            names,
            ints([blocks_of(*pair, size) for pair in zip(computed, lengths, strict=True)]).T,
            strict=True,
        )
    x = x.view(len(lengths), -1, channels) if cube else x
    second = pool.clone()
    y = npu.npu_fused_causal_conv1d(x, weight, pool, **options)
    close(y, want.view(x.shape))
    assert torch.equal(pool, after)
    live = (
        (table.view(len(lengths), -1)[:, 0] >= 0)
        .repeat_interleave(ints(lengths))
        .view(*x.shape[:-1], 1)
    )
    want = torch.where(live, y, x)
    npu.npu_fused_causal_conv1d_v2(x, weight, second, **options)
    assert torch.equal(x, want)
    assert torch.equal(second, after)


PREFILL, DRAFTS = (
    [5, 3, 7, 4],
    {"lengths": [3] * 4, "columns": 4, "accepted": [1, 2, 1, 3], "computed": [5, 3, 7, 4]},
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        DRAFTS | {"table": torch.arange(4), "residual": False, "cube": True},
        {"lengths": PREFILL, "columns": 2, "table": ints([0, 3, 1, 5]), "computed": [0] * 4},
        {
            "lengths": PREFILL,
            "columns": 2,
            "table": torch.arange(8).view(4, 2),
            "computed": [0] * 4,
        },
        DRAFTS | {"table": torch.arange(8).view(4, 2)},
        {
            "lengths": PREFILL,
            "columns": 2,
            "table": torch.arange(4),
            "computed": [10, 5, 20, 8],
            "pangu": False,
        },
    ],
    ids=["3-D update", "prefill", "prefix-cached prefill", "prefix-cached decode", "default mode"],
)
def test_the_published_npu_cases(dtype, case):
    check_npu(dtype, **case)


@given(st.data())
def test_random_npu_cases(data):
    def each(strategy):
        return data.draw(st.lists(strategy, min_size=5, max_size=5))

    columns, flags = data.draw(st.integers(2, 5)), each(st.booleans())
    table = torch.randperm(40).view(5, 8)
    table[ints(each(st.integers(0, 4))) == 4] = -1
    table[0] = torch.arange(40, 48)
    accepted = each(st.integers(1, columns - 1)) if flags[0] else None
    lengths, computed = each(st.integers(0, 14)), each(st.integers(0, 9))
    check_npu(
        torch.float16,
        lengths,
        columns,
        table if flags[1] else table[:, 0],
        computed,
        accepted,
        4,
        *flags[2:4],
        channels=37,
    )


BLOCK, CHANNELS, MAX_DRAFTS = 8, 40, 3


@dataclass
class Request:
    tokens: torch.Tensor
    prompt: int
    speculative: bool
    done: int = 0
    accepted: int = 1
    table: list = field(default_factory=list)


class Engine:
    """Arrivals, chunked prefill, a prefix cache, drafts and slot reuse, as vLLM drives the kernels."""

    def __init__(self):
        self.random, self.weight, self.bias = (
            random.Random(0),
            torch.randn(CHANNELS, 4),
            torch.randn(CHANNELS),
        )
        self.pool = torch.full((120, 3 + MAX_DRAFTS, CHANNELS), torch.nan).mT
        self.free, self.prefixes, self.requests = list(range(1, 120)), {}, []
        self.openings = torch.randn(3, 3 * BLOCK, CHANNELS)
        self.counts = dict.fromkeys(["hits", "rejected", "finished", "chunks"], 0)

    def key(self, request, block):
        return request.tokens[: (block + 1) * BLOCK].numpy().tobytes()

    def admit(self):
        opening = self.random.choice(self.openings)[: self.random.randint(0, 3 * BLOCK)]
        prompt = len(opening) + self.random.randint(1, 12)
        tokens = torch.cat(
            [opening, torch.randn(prompt - len(opening) + self.random.randint(1, 20), CHANNELS)]
        )
        request = Request(tokens, prompt, self.random.random() < 0.5)
        while request.done + BLOCK < prompt and (
            slot := self.prefixes.get(self.key(request, len(request.table)))
        ):
            request.table.append(slot)
            request.done += BLOCK
        self.counts["hits"] += bool(request.done)
        self.requests.append(request)

    def tables(self, batch, counts):
        for request, count in zip(batch, counts, strict=True):
            while len(request.table) * BLOCK < request.done + count:
                request.table.append(self.free.pop(self.random.randrange(len(self.free))))
        # One more row, of null blocks, pads the batch.
        return ints(
            [request.table + [0] * (9 - len(request.table)) for request in batch] + [[0] * 9]
        )

    def expect(self, request, outputs):
        want = plain_conv(request.tokens.T[None], self.weight, self.bias, True)[0].T
        close(outputs, want[request.done : request.done + len(outputs)])
        request.done += len(outputs)

    def prefill(self, batch):
        counts = [min(self.random.randint(1, 20), r.prompt - r.done) for r in batch]
        x = torch.cat(
            [
                *(r.tokens[r.done : r.done + n] for r, n in zip(batch, counts, strict=True)),
                torch.randn(2, CHANNELS),
            ]
        )
        done = ints([r.done for r in batch] + [0])
        first, last, initial = ints(
            [blocks_of(*pair, BLOCK) for pair in zip(done.tolist(), [*counts, 2], strict=True)]
        ).T
        y = vllm.causal_conv1d_fn(
            *(
                x.T,
                self.weight,
                self.bias,
                self.pool,
                offsets_of([*counts, 2]),
                self.tables(batch, counts),
                done > 0,
            ),
            *("silu", -1, 0, first, last, initial, done, BLOCK),
        )
        for request, outputs in zip(batch, y.T.split([*counts, 2]), strict=False):
            self.counts["chunks"] += bool(request.done)
            self.expect(request, outputs)
            for block in range(min(request.done, request.prompt - 1) // BLOCK):
                if any(
                    torch.equal(o[: (block + 1) * BLOCK], request.tokens[: (block + 1) * BLOCK])
                    for o in self.openings
                ):
                    self.prefixes.setdefault(self.key(request, block), request.table[block])

    def decode(self, batch):
        table, done = self.tables(batch, [1] * len(batch)), ints([r.done for r in batch] + [1])
        x = torch.stack([*(r.tokens[r.done] for r in batch), torch.randn(CHANNELS)])
        blocks = {
            "block_idx_last_scheduled_token": done // BLOCK,
            "initial_state_idx": (done - 1) // BLOCK,
        }
        assert (
            vllm.causal_conv1d_update(x, self.pool, self.weight, self.bias, True, table, **blocks)
            is x
        )
        for request, output in zip(batch, x, strict=False):
            self.expect(request, output[None])

    def speculate(self, batch):
        counts = [self.random.randint(1, 1 + MAX_DRAFTS) for _ in batch]
        right = [
            r.tokens[r.done : r.done + self.random.randint(1, n)]
            for r, n in zip(batch, counts, strict=True)
        ]
        x = torch.cat(
            [
                torch.cat([good, torch.randn(n - len(good), CHANNELS)])
                for good, n in zip(right, counts, strict=True)
            ]
        )
        slots, accepted = ints([r.table[-1] for r in batch]), ints([r.accepted for r in batch])
        y = vllm.causal_conv1d_update(
            x, self.pool, self.weight, self.bias, "silu", slots, accepted, offsets_of(counts), 4
        )
        for request, good, outputs in zip(batch, right, y.split(counts), strict=True):
            self.counts["rejected"] += len(outputs) - len(good)
            request.accepted = len(good)
            self.expect(request, outputs[: len(good)])

    def step(self):
        if len(self.requests) < 8 and self.random.random() < 0.6:
            self.admit()
        batches = {self.prefill: [], self.decode: [], self.speculate: []}
        for r in self.requests:
            batches[
                self.prefill
                if r.done < r.prompt
                else self.speculate
                if r.speculative
                else self.decode
            ].append(r)
        for serve, batch in batches.items():
            if batch:
                serve(batch)
        finished = [r for r in self.requests if r.done == len(r.tokens)]
        self.requests = [r for r in self.requests if r.done < len(r.tokens)]
        self.free += [
            slot for r in finished for slot in r.table if slot not in self.prefixes.values()
        ]
        self.counts["finished"] += len(finished)


def test_every_request_of_an_engine_gets_one_plain_convolution():
    engine = Engine()
    for _ in range(400):
        engine.step()
    assert min(engine.counts.values()) > 50
    assert engine.pool[0].isnan().all()


def test_a_short_ragged_request_ends_with_the_right_state():
    pool = ints([[[0.0, 0, 0]], [[7, 8, 9]], [[1, 2, 3]]])
    x = ints([[104.0], [4], [5], [6]])
    vllm.causal_conv1d_update(
        x,
        pool,
        torch.ones(1, 4),
        conv_state_indices=ints([1, 2]),
        query_start_loc=ints([0, 1, 4]),
        max_query_len=3,
    )
    assert pool[1:].tolist() == [[[8, 9, 104]], [[4, 5, 6]]]
    assert x.flatten().tolist() == [128, 10, 14, 18]


def test_rejected_drafts_are_forgotten():
    pool, weight = ints([[[1.0, 2, 0, 0]]]), ints([[100.0, 10, 1]])
    vllm.causal_conv1d_update(ints([[[3.0, 8, 9]]]), pool, weight, num_accepted_tokens=ints([1]))
    assert pool.tolist() == [[[2, 3, 8, 9]]]
    y = vllm.causal_conv1d_update(
        ints([[[4.0, 5, 6]]]), pool, weight, num_accepted_tokens=ints([1])
    )
    assert (y.tolist(), pool.tolist()) == ([[[234, 345, 456]]], [[[3, 4, 5, 6]]])


def test_a_long_acceptance_then_a_short_step():
    pool = ints([[[1.0, 2, 3, 4, 5]]])
    y = vllm.causal_conv1d_update(
        ints([[[6.0, 7]]]), pool, ints([[1000.0, 100, 10, 1]]), num_accepted_tokens=ints([3])
    )
    assert (y.tolist(), pool.tolist()) == ([[[3456, 4567]]], [[[4, 5, 6, 7, 5]]])


def test_nothing_accepted_is_ignored_on_a_skipped_row():
    x, pool = torch.ones(1, 8, 3), torch.randn(2, 8, 5)
    before = pool.clone()
    vllm.causal_conv1d_update(
        x, pool, torch.ones(8, 4), conv_state_indices=ints([0]), num_accepted_tokens=ints([0])
    )
    assert torch.equal(pool, before)
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            {"conv_state_indices": ints([1, 4])},
            IndexError,
            "conv_state_indices gives row 1 the slot 4; expected a slot below 4",
        ),
        (
            {"num_accepted_tokens": ints([1])},
            ValueError,
            r"num_accepted_tokens has shape \(1,\); expected size 2",
        ),
        (
            {"query_start_loc": ints([0, 3, 2])},
            ValueError,
            r"query_start_loc\[2\] is 2; expected 3 to 5",
        ),
        (
            {"query_start_loc": ints([0, 3, 6])},
            ValueError,
            r"query_start_loc\[2\] is 6; expected 3 to 5",
        ),
        (
            {"num_accepted_tokens": ints([1, 0])},
            IndexError,
            r"num_accepted_tokens\[1\] is 0; expected 1 to 3",
        ),
        (
            {"num_accepted_tokens": ints([4, 1])},
            IndexError,
            r"num_accepted_tokens\[0\] is 4; expected 1 to 3",
        ),
        (
            {"num_accepted_tokens": ints([1, 1]), "query_start_loc": ints([0, 1, 5])},
            ValueError,
            "conv_state has 5 columns; .* needs 6",
        ),
        ({"block_idx_last_scheduled_token": ints([0, 0])}, ValueError, "initial_state_idx is None"),
        (
            {"block_idx_last_scheduled_token": ints([0, 1]), "initial_state_idx": ints([0, 0])},
            IndexError,
            r"last_scheduled_token\[1\] is 1",
        ),
    ],
)
def test_bad_metadata_leaves_the_pool_alone(change, kind, message):
    arguments = {
        "x": torch.randn(5, 8),
        "conv_state": torch.randn(4, 8, 5),
        "weight": torch.randn(8, 4),
        "conv_state_indices": ints([1, 2]),
        "query_start_loc": ints([0, 3, 5]),
    }
    refused(vllm.causal_conv1d_update, arguments | change, kind, message)
