import gc
import os
import signal

import pytest

# Set before torch loads, and inherited by every process that a test starts.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
os.environ["DNDFNET_OUTAGE_SECONDS"] = "0.2"
# Freed memory is kept, since faulting it in again is slow.
os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(256 << 20))
# Under nohup the tests' processes would inherit an ignored signal. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
gc.set_threshold(50_000, 10, 1000)  # a worker holds millions of objects
pytest.register_assert_rewrite("tests.helpers")

from tests.helpers import HAS_A_GPU, SMALL, skip_rendering, write_class_folders  # noqa: E402

if not HAS_A_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU's kernels then run on tensors in host memory


# A GPU's node may have only what training needs. CI has them all.
OPTIONAL = {"hypothesis", "nvidia", "onnx", "onnxruntime", "playwright", "wandb"}


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = (getattr(error.__cause__, "name", None) or "").partition(".")[0]
            if missing in OPTIONAL and os.environ.get("CI") != "true":
                pytest.skip(f"{self.nodeid} needs {missing}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order, so those that wait or are long must not come last."""
    first = ["slurm", "runtime", "training", "reports", "gpu", "evaluation", "cli", "studies"]
    ranks = {folder: rank for rank, folder in enumerate(first)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(first)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A message may name a file that is not in UTF-8, which a worker could not send back."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_collection_finish():
    gc.freeze()  # all that the imports have made


@pytest.fixture(scope="module", autouse=True)
def later_collections_are_short():
    """Building a plug-in's forest collects garbage, which would visit what earlier tests keep."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """21 training and 5 validation images of 3 classes."""
    return write_class_folders(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def small(pictures):
    """Overrides for a run of six steps, with batches of 10, 10 and 1."""
    return [*SMALL, f"data.root={pictures}"]


@pytest.fixture(scope="module", autouse=True)
def figures_are_built_but_not_rendered(request):
    """Commands in new interpreters still render them."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("renders"):
            skip_rendering(patch)
        if request.node.get_closest_marker("without_figures"):
            patch.setattr("dndfnet.reports.writing._pictures", lambda *_: [])
        yield
