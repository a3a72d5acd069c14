"""The decode kernels and their launcher on host threads. decode_scenarios.h checks the values."""

import pytest

from tests.cuda_on_cpu.runs import RACE, ordering_sites, run

pytestmark = pytest.mark.slow


def run_alone(sanitizer, scenario, multiprocessors, threads, mutant=None):
    return run(sanitizer, scenario, 1, multiprocessors, threads, mutant)


@pytest.mark.parametrize(
    ("scenario", "multiprocessors", "threads"),
    [("linear_edges", 2, 64), ("attention_edges", 2, 32), ("attention_splits", 6, 32)],
)
def test_odd_shapes_match_fp64_and_stay_in_bounds(scenario, multiprocessors, threads):
    run_alone("address", scenario, multiprocessors, threads)


@pytest.mark.parametrize("scenario", ["linear_long_rows", "attention_full_block"])
def test_blocks_as_large_as_on_a_gpu(scenario):
    run_alone("address", scenario, 2, 512)


def test_the_norm_stays_within_the_range_of_fp16():
    run_alone("address", "linear_fp16_range", 1, 32)


def test_a_position_outside_the_cache_gives_nan_and_stores_nothing():
    run_alone("address", "attention_outside_the_cache", 6, 32)


def test_repeats_give_the_same_bits_and_do_not_race():
    run_alone("thread", "attention_repeats", 3, 32)


# The source, and the scenario and block size that need all of its orderings.
ORDERINGS = {"norm_linear.cu": ("linear_ordering", 128), "attention.cu": ("attention_ordering", 64)}


@pytest.mark.parametrize("source", ORDERINGS)
def test_removing_any_ordering_is_caught(source):
    scenario, threads = ORDERINGS[source]
    run_alone("thread", scenario, 1, threads)
    sites = [site for site, _ in ordering_sites() if site.startswith(f"{source}:")]
    assert len(sites) >= 4
    for site in sites:
        result = run_alone("thread", scenario, 1, threads, mutant=site)
        assert RACE in result.stderr or "FAILED" in result.stderr, site
