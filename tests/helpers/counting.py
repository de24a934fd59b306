"""A fixture that sees which kernels run."""

import pytest

from convsmith.runtime.library import Kernel


@pytest.fixture
def specs_run():
    """`kernels_run` fills it."""
    return set()


@pytest.fixture
def kernels_run(monkeypatch, specs_run):
    """The operation of each kernel that runs from now on."""

    calls = []

    def counted(method):
        def get(kernel):
            def run(*values):
                result = vars(kernel)[method](*values)
                calls.append(kernel.spec.op)
                specs_run.add(kernel.spec.tuned_as)
                return result

            return run

        return property(get, lambda kernel, run: vars(kernel).update({method: run}))

    for method in ("run", "run_brief"):
        monkeypatch.setattr(Kernel, method, counted(method), raising=False)
    return calls
