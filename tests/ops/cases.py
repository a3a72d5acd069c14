"""Each differentiable operation beside its definition in one process, on uneven shards."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tpcomm
from tpcomm.resolve import resolve


def draw(shape, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


@dataclass
class Case:
    """A list stands for one value on each rank, and anything else for a replicated value."""

    shapes: tuple
    sharded: Callable
    whole: Callable

    def inputs(self, dtype=torch.float64, seed=0):
        def one(shape, number):
            return draw(shape, 1000 * seed + number, dtype).requires_grad_()

        return [
            [one(each, 10 * i + rank) for rank, each in enumerate(shape)]
            if isinstance(shape, list)
            else one(shape, 10 * i)
            for i, shape in enumerate(self.shapes)
        ]


def own(values, rank):
    return [value[rank] if isinstance(value, list) else value for value in values]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def cases(size):
    lengths, widths = [3, 0, 2, 1][:size], [4, 5, 3, 2][:size]
    total, same = sum(lengths), [(2, 3)] * size

    def partial_sums(xs, weights):
        return sum(map(F.linear, xs, weights))

    def exchanged(xs, split_dim, concat_dim, sizes):
        parts = [x.split(each, split_dim) for x, each in zip(xs, sizes, strict=True)]
        return [torch.cat(arrived, concat_dim) for arrived in zip(*parts, strict=True)]

    routed = [[(2 * source + target) % 3 for target in range(size)] for source in range(size)]

    def route(x):
        rank = resolve(None).rank
        arriving = [sent[rank] for sent in routed]
        return tpcomm.all_to_all(x, send_sizes=routed[rank], recv_sizes=arriving)

    def norm(xs, residual, weight):
        summed = sum(xs) + residual
        return summed * (summed.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight, summed

    return {
        "all_reduce": Case((same,), tpcomm.all_reduce, sum),
        "all_reduce avg": Case(
            (same,), lambda x: tpcomm.all_reduce(x, op="avg"), lambda xs: sum(xs) / size
        ),
        "all_reduce grad=sum": Case(
            (same,), lambda x: tpcomm.all_reduce(x, grad="sum"), lambda xs: [sum(xs)] * size
        ),
        "all_reduce avg grad=sum": Case(
            (same,),
            lambda x: tpcomm.all_reduce(x, op="avg", grad="sum"),
            lambda xs: [sum(xs) / size] * size,
        ),
        "all_reduce_grad": Case(((2, 3),), tpcomm.all_reduce_grad, lambda x: [x] * size),
        "all_gather": Case((same,), tpcomm.all_gather, torch.cat),
        "all_gather scalars": Case(([()] * size,), tpcomm.all_gather, torch.stack),
        "all_gather uneven": Case(
            ([(2, n) for n in lengths],),
            lambda x: tpcomm.all_gather(x, dim=-1, sizes=lengths),
            lambda xs: torch.cat(xs, -1),
        ),
        "all_gather grad=sum": Case(
            ([(n, 2) for n in lengths],),
            lambda x: tpcomm.all_gather(x, sizes=lengths, grad="sum"),
            lambda xs: [torch.cat(xs)] * size,
        ),
        "reduce_scatter": Case(
            ([(2, 5)] * size,),
            lambda x: tpcomm.reduce_scatter(x, dim=1),
            lambda xs: list(sum(xs).tensor_split(size, 1)),
        ),
        "scatter": Case(
            ((total, 2),),
            lambda x: tpcomm.scatter(x, sizes=lengths),
            lambda x: list(x.split(lengths)),
        ),
        "all_to_all": Case(
            ([(2, 2 * size)] * size,),
            lambda x: tpcomm.all_to_all(x, -1),
            lambda xs: exchanged(xs, 1, 1, [2] * size),
        ),
        "all_to_all of routed tokens": Case(
            ([(sum(sent), 2) for sent in routed],), route, lambda xs: exchanged(xs, 0, 0, routed)
        ),
        "all_to_all from sequence to heads": Case(
            ([(2, n, sum(widths)) for n in lengths],),
            lambda x: tpcomm.all_to_all(x, 2, 1, send_sizes=widths, recv_sizes=lengths),
            lambda xs: exchanged(xs, 2, 1, [widths] * size),
        ),
        "linear_all_reduce": Case(
            ([(2, 3, k) for k in widths], [(7, k) for k in widths], (7,), (2, 3, 7)),
            tpcomm.linear_all_reduce,
            lambda xs, weights, bias, residual: partial_sums(xs, weights) + bias + residual,
        ),
        "linear_all_reduce of many rows": Case(
            ([(37, k) for k in lengths], [(5, k) for k in lengths]),
            tpcomm.linear_all_reduce,
            partial_sums,
        ),
        "linear_all_reduce of a vector": Case(
            ([(k,) for k in widths], [(5, k) for k in widths]),
            tpcomm.linear_all_reduce,
            partial_sums,
        ),
        "all_reduce_rms_norm": Case(
            ([(2, 3, 7)] * size, (2, 3, 7), (7,)),
            lambda x, residual, weight: tpcomm.all_reduce_rms_norm(x, residual, weight, 1e-3),
            norm,
        ),
        "all_gather_linear": Case(
            ([(33, 6)] * size, [(n, 6) for n in widths]),
            tpcomm.all_gather_linear,
            lambda xs, weights: [F.linear(torch.cat(xs), weight) for weight in weights],
        ),
        "all_gather_linear uneven": Case(
            ([(2, n, 6) for n in lengths], [(n, 6) for n in widths], [(n,) for n in widths]),
            lambda *operands: tpcomm.all_gather_linear(*operands, dim=1, sizes=lengths),
            lambda xs, weights, biases: list(
                map(F.linear, [torch.cat(xs, 1)] * size, weights, biases)
            ),
        ),
        "linear_reduce_scatter": Case(
            ([(67, k) for k in widths], [(6, k) for k in widths]),
            tpcomm.linear_reduce_scatter,
            lambda xs, weights: list(partial_sums(xs, weights).tensor_split(size)),
        ),
        "linear_reduce_scatter uneven": Case(
            ([(2, total, k) for k in widths], [(6, k) for k in widths], (6,)),
            lambda *operands: tpcomm.linear_reduce_scatter(*operands, dim=-2, sizes=lengths),
            lambda xs, weights, bias: list((partial_sums(xs, weights) + bias).split(lengths, 1)),
        ),
    }
