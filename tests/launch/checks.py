import torch


def total(comm):
    """The sum of rank + 1 over the ranks, which shows who is in the job."""
    return comm.all_reduce_(torch.tensor(comm.rank + 1)).item()


def start_and_total(start, **options):
    with start(**options) as comm:
        return total(comm)


def values(outcomes):
    failures = [outcome.traceback for outcome in outcomes if outcome.error]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def assert_raised(outcome, kind, *phrases):
    assert isinstance(outcome.error, kind), outcome
    for phrase in phrases:
        assert phrase in str(outcome.error)
