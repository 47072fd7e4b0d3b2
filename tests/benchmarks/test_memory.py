from benchmarks.memory import write_images
from tests.helpers import SMALL, metrics, succeed


def test_its_generated_images_can_be_trained_and_scored_on(tmp_path):
    write_images(tmp_path / "data/train", 10)
    write_images(tmp_path / "data/val", 4)
    succeed("train", *SMALL, f"data.root={tmp_path}/data", f"run_dir={tmp_path}/run")
    assert metrics(tmp_path / "run")[-1]["held_out_samples"] == 4
