import itertools
import os
import subprocess
import sys
import threading
import warnings

import joblib
import pytest

from facewarp import InputError, parallel


def halve_even_number(number):
    if number % 2:
        raise InputError(f"{number} is odd")
    return number // 2


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 250])
def test_map_items_keeps_order(count, n_jobs):
    results = [str(result) for result in parallel.map_items(halve_even_number, range(count), n_jobs=n_jobs)]
    assert results == [f"{n} is odd" if n % 2 else str(n // 2) for n in range(count)]


def test_map_items_raises_unexpected_exception():
    with pytest.raises(ZeroDivisionError):
        list(parallel.map_items(lambda n: 1 / n, [1, 0, 2], n_jobs=2))


def test_map_items_runs_threads_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    assert sorted(parallel.map_items(lambda shared, _: shared.wait(), "ab", shared=barrier, n_jobs=2)) == [0, 1]


def test_map_items_consumes_items_lazily():
    counter = itertools.count()
    results = parallel.map_items(abs, counter, n_jobs=2)
    assert list(itertools.islice(results, 100)) == list(range(100))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results.close()
    assert next(counter) <= 200


def test_map_items_divides_thread_budget():
    def get_budget(_):
        return parallel.get_thread_budget()

    def is_nested_batch_sequential(_):
        return {threading.get_ident()} == set(parallel.map_items(lambda _: threading.get_ident(), range(5), n_jobs=4))

    assert list(parallel.map_items(get_budget, [0], n_jobs=4)) == [4]
    assert list(parallel.map_items(get_budget, range(2), n_jobs=4)) == [2, 2]
    assert list(parallel.map_items(get_budget, range(9), n_jobs=4)) == [1] * 9
    assert all(parallel.map_items(is_nested_batch_sequential, range(4), n_jobs=2))


def test_map_items_uses_active_backend():
    with joblib.parallel_config(backend="sequential"):
        assert set(parallel.map_items(lambda _: threading.get_ident(), range(5), n_jobs=2)) == {threading.get_ident()}


def test_map_items_skips_joblib_import_for_one_item():
    code = "import sys, facewarp.parallel as p; print(*p.map_items(abs, [-1], n_jobs=2), 'joblib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "False"]


def test_map_items_finishes_running_items_at_exit():
    code = """if True:
        import threading, time
        from facewarp import parallel
        started = threading.Event()
        def process_item(item):
            if item == 1:
                started.set()
                time.sleep(0.8)
                print("finished")
        results = parallel.map_items(process_item, range(2), n_jobs=2)
        next(results), started.wait()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["finished"]


def test_map_items_uses_process_backend():
    with joblib.parallel_config(backend="loky"):
        assert os.getpid() not in set(parallel.map_items(lambda _: os.getpid(), range(3), n_jobs=2))


def test_map_items_keeps_order_on_processes():
    def process_item(number):
        if number == 1:
            raise InputError("odd")
        return number, os.getpid()

    first, error, last = parallel.map_items(process_item, range(3), n_jobs=2, processes=2)
    assert (first[0], str(error), last[0]) == (0, "odd", 2)
    assert os.getpid() not in (first[1], last[1])
