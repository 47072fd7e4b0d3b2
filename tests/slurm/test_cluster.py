"""The job scripts under a real two-node Slurm. One file, so that one worker starts one cluster."""

import re
import shutil
import sys
from datetime import datetime, timedelta

import pytest

from dndfnet.runtime.distributed import slurm_port
from dndfnet.runtime.run_dir import RunDir
from tests.gpu.stand_in import misfit
from tests.helpers import (
    ON_LENET,
    ON_VECTORS,
    REPOSITORY,
    assert_same_run,
    metrics,
    report,
    succeed,
    write_vectors,
)
from tests.processes import succeed_on
from tests.slurm.harness import HERE, STAND_IN, Job, fresh_clone
from tests.studies.helpers import STUDY, write_study

NO_GPUS = "--gpus-per-node=0"
ONE_NODE = ["--nodes=1", NO_GPUS]
TWO_NODES = ["--nodes=2", NO_GPUS]
DEFAULTS = ["experiment=paper", "evaluate=true"]
TF32 = "--prefer-tf32"
UNRENDERED = {"DNDFNET_PYTHON": str(HERE / "unrendered.sh"), "REAL_PYTHON": sys.executable}


@pytest.fixture(autouse=True)
def no_jobs_left_behind(cluster):
    """A failed test's job would hold GPUs that later tests wait for."""
    before = len(cluster.submitted)
    yield
    for number in cluster.submitted[before:]:
        cluster.run("scancel", "--quiet", number)


def test_the_bare_command_asks_for_twelve_nodes_of_one_gpu(cluster, clone):
    job = cluster.submit(clone, "slurm/train.sh")
    assert job.field("NumNodes")[0] in ("12", "12-12")
    assert job.field("TresPerNode")[0].endswith("gpu:1")
    asked = [job.field(name) for name in ("CPUs/Task", "MinMemoryNode", "TimeLimit")]
    assert asked == [["6"], ["48G"], ["1-00:00:00"]]


def test_without_overrides_it_is_the_published_run(cluster, clone):
    job = cluster.submit(clone, "--nodes=2", "slurm/train.sh")
    expected = [str(clone / "train.py"), *DEFAULTS, "data.root=/imagenet", TF32]
    assert job.ends("COMPLETED").arguments() == [expected] * 2


@pytest.mark.parametrize(
    ("flags", "ranks", "gpus", "threads"),
    [
        ("--gres=gpu:1 --cpus-per-task=4", 2, "0", "4"),
        ("--gres=gpu:2", 4, "0,1", "3"),
        ("--gpus-per-node= --gpus-per-task=1 --ntasks-per-node=2", 4, "0,1", "6"),
        ("--gpus-per-node= --gpus-per-task=2 --ntasks=2", 4, "0,1", "3"),
        ("--gpus-per-node=2 --gpu-bind=single:1", 4, "0,1", "3"),
        ("--gpus-per-node=2 --cpus-per-task=6", 4, "0,1", "3"),
        ("--gpus-per-node=dummy:2 --ntasks-per-node=2 --cpus-per-task=3", 4, "0,1", "3"),
        ("--gpus-per-node= --gres=gpu:dummy:2", 4, "0,1", "3"),
        ("--exclusive", 2, "0", "32"),
        ("--gpus-per-node=0 --cpus-per-task=4", 2, None, "4"),
        ("--gpus-per-node= --ntasks-per-node=3 --cpus-per-task=2", 6, None, "2"),
    ],
)
def test_ranks_follow_the_sbatch_flags(cluster, clone, flags, ranks, gpus, threads):
    job = cluster.submit(clone, "--nodes=2", *flags.split(), "slurm/train.sh").ends("COMPLETED")
    assert job.variable("SLURM_STEP_NUM_TASKS") == [str(ranks)] * ranks
    assert job.variable("SLURMD_NODENAME") == sorted(["node1", "node2"] * (ranks // 2))
    assert job.variable("CUDA_VISIBLE_DEVICES") == [gpus] * ranks
    assert job.variable("OMP_NUM_THREADS") == [threads] * ranks
    allocated = "2" if flags == "--exclusive" else gpus and str(ranks // 2)
    assert job.variable("DNDFNET_ALLOCATED_GPUS_A_NODE") == [allocated] * ranks


@pytest.mark.parametrize("name", ["train", "eval"])
def test_overrides_arrive_intact_from_outside_the_checkout(cluster, clone, tmp_path, name):
    overrides = ["data.root=/a b/c=d.sh e", "network.dropout=[1,2]", "x='*'  \"$HOME\" `id` \\;"]
    job = cluster.submit(tmp_path, *TWO_NODES, f"my clone/slurm/{name}.sh", *overrides)
    expected = [
        str(clone / f"{name}.py"),
        *([*DEFAULTS, TF32] if name == "train" else []),
        *overrides,
    ]
    assert job.ends("COMPLETED").arguments() == [expected] * 2
    assert job.variable("PWD") == [str(tmp_path)] * 2


def test_a_copy_outside_the_checkout_says_why_it_cannot_run(cluster, clone, tmp_path):
    job = cluster.submit(tmp_path, *ONE_NODE, shutil.copy(clone / "slurm/train.sh", tmp_path))
    assert "by its path in the checkout" in job.ends("FAILED").log()


def test_the_site_file_reaches_the_ranks_even_with_no_environment_exported(cluster, clone):
    (clone / "slurm/site.sh").write_text(
        f"DNDFNET_PYTHON='{STAND_IN}'\n"
        "DNDFNET_DATA='/the pack'\nDNDFNET_STAGE_DIR=/local\nMASTER_ADDR=node1-fast\n"
    )
    job = cluster.submit(clone, *TWO_NODES, "--export=SLURM_CONF", "slurm/train.sh")
    assert job.ends("COMPLETED").variable("MASTER_ADDR") == ["node1-fast"] * 2
    assert job.arguments()[0][-3:-1] == ["data.root=/the pack", "data.stage_dir=/local"]


def test_without_a_data_path_no_rank_starts(cluster, clone):
    job = cluster.submit(clone, *TWO_NODES, "slurm/train.sh", DNDFNET_DATA="").ends("FAILED")
    assert "data.root=DIR" in job.log() and "DNDFNET_DATA" in job.log()
    assert not job.arguments()


@pytest.mark.parametrize(
    ("flags", "tasks"), [([], 9), (["--array=3-5%2"], 3), (["--array=7"], 1)], ids=str
)
def test_the_tasks_of_an_array_cover_every_part(cluster, clone, flags, tasks):
    job = cluster.submit(clone, NO_GPUS, *flags, "slurm/sweep.sh", "seed=1,2").ends("COMPLETED")
    assert [arguments[-3:] for arguments in job.arguments()] == [
        ["--multirun", f"--part={part}/{tasks}", "seed=1,2"] for part in range(tasks)
    ]


def test_an_array_with_gaps_is_refused(cluster, clone):
    job = cluster.submit(clone, NO_GPUS, "--array=0,2", "slurm/sweep.sh", "seed=1,2,3")
    assert "would leave combinations out" in job.ends("FAILED").log()


@pytest.mark.parametrize(
    ("first", "second"),
    [("exit 1", "exit 1"), ("exit 75", "exit 1"), ("idle", "exit 1"), ("idle", "kill -SEGV $$")],
)
def test_a_rank_that_fails_by_itself_ends_the_job(cluster, clone, first, second):
    ranks = f"ulimit -c 0; if ((SLURM_PROCID)); then {second}; else {first}; fi"
    wait = "1" if first == "idle" else "60"
    job = cluster.submit(clone, *TWO_NODES, "slurm/train.sh", ON_START=ranks, SLURM_WAIT=wait)
    assert "Requeueing" not in job.ends("FAILED").log()


def test_scancel_lets_the_ranks_save_and_is_final(cluster, clone):
    job = cluster.submit(clone, *TWO_NODES, "slurm/train.sh", ON_START="idle")
    job.wait_for_ranks(2)
    cluster.run("scancel", job.number)
    assert len(job.ends("CANCELLED").records("saved")) == 2


@pytest.fixture(scope="module")
def interrupted(cluster, tmp_path_factory):
    """Jobs that come back after a requeue. They are started together to share Slurm's delays."""
    clone = fresh_clone(tmp_path_factory.mktemp("interrupted"))

    def start(*flags, script="slurm/train.sh", **environment):
        return cluster.submit(clone, "-c1", *flags, script, **{"ON_START": "idle"} | environment)

    def second_rank(ends):
        return f"ulimit -c 0; ((SLURM_PROCID)) && {ends}; idle"

    few = {"DNDFNET_MAX_REQUEUES": "1", "DNDFNET_MAX_STALLS": "1"}
    jobs = {
        "preemptible": start("-N1", "-ppreemptible", "-wnode1", "--gpus-per-node=2"),
        "graceful": start("-N1", "-pgraceful", "-wnode2", "--gpus-per-node=2"),
        "scontrol": start(*ONE_NODE),
        # CONT is a warning that goes unheeded, as during a long evaluation.
        "overrun": start(*ONE_NODE, "--signal=CONT", ON_RESTART="scancel $job; idle"),
        "endless": start(*TWO_NODES, ON_START="save", ON_RESTART="save", **few),
        "stalled": start(
            *ONE_NODE, ON_START="exit 75", ON_RESTART="exit 75", DNDFNET_MAX_STALLS="2"
        ),
        "paused": start(*ONE_NODE, ON_START="exit 75", ON_RESTART="exit 75"),
        "killed": start(*TWO_NODES, ON_START=second_rank("kill -KILL $$"), SLURM_WAIT="1"),
        "hung": start(*TWO_NODES, ON_START=second_rank("exit 75"), SLURM_WAIT="1"),
        # As torch ends a rank when NCCL times out or loses a peer.
        "aborted": start(*TWO_NODES, ON_START=second_rank("kill -ABRT $$"), SLURM_WAIT="1"),
        "array": start(
            NO_GPUS,
            "--array=0-1",
            script="slurm/sweep.sh",
            ON_START="if ((SLURM_ARRAY_TASK_ID)); then save; fi",
        ),
    }
    for name, ranks in {"preemptible": 2, "graceful": 2, "scontrol": 1, "overrun": 1}.items():
        jobs[name].wait_for_ranks(ranks)
    for node in ("node1", "node2"):
        cluster.submit(clone, f"--nodelist={node}", "--gpus-per-node=2", "--wrap=true")
    cluster.run("scontrol", "requeue", jobs["scontrol"].number)
    cluster.run("scontrol", "update", f"job={jobs['overrun'].number}", "EndTime=now+2")
    return jobs


@pytest.mark.parametrize(("cause", "ranks"), [("preemptible", 2), ("graceful", 2), ("scontrol", 1)])
def test_a_job_that_slurm_interrupts_saves_and_comes_back(interrupted, cause, ranks):
    job = interrupted[cause].ends("COMPLETED", restarts=1)
    assert len(job.records("saved")) == ranks
    assert job.arguments() == job.arguments()[:1] * 2 * ranks
    assert job.log().count("stand-in start 0") == job.log().count("stand-in start 1") == ranks
    (began,) = {*job.variable("DNDFNET_FIRST_START")}
    assert began.isdecimal() and not [*job.folder.glob(f".slurm-{job.number}.*")]


@pytest.mark.parametrize("cause", ["killed", "hung", "aborted"])
def test_a_job_comes_back_whichever_status_srun_ends_with(interrupted, cause):
    interrupted[cause].ends("COMPLETED", restarts=1)


def test_a_job_that_keeps_saving_nothing_pauses_and_gives_up(interrupted):
    assert "2 starts in a row have saved" in interrupted["stalled"].ends("FAILED", restarts=1).log()
    job = interrupted["paused"]
    job.wait_for(lambda: "It waits for 900 seconds" in job.log())
    job.wait_for(lambda: job.field("JobState") == ["PENDING"])
    (begins,) = job.field("EligibleTime")
    assert datetime.fromisoformat(begins) > datetime.now() + timedelta(minutes=5)


def test_requeues_are_limited(interrupted):
    job = interrupted["endless"].ends("FAILED", restarts=1)
    assert "DNDFNET_MAX_REQUEUES is 1" in job.log() and "has saved" not in job.log()
    assert len(job.records("saved")) == 4


def test_a_task_of_an_array_requeues_only_itself(interrupted):
    job = interrupted["array"].ends("COMPLETED", restarts=1)
    assert [arguments[-1] for arguments in job.arguments()] == [
        f"--part={part}/2" for part in (0, 1, 1)
    ]


def test_a_run_stopped_by_the_time_limit_ends_as_an_uninterrupted_one(cluster, clone, small):
    overrides = ["experiment=demo", *small, *ON_LENET, "network.dropout=[0.1,0.2,0.3]"]
    late = {"DNDFNET_PYTHON": str(HERE / "late_rank.sh"), "REAL_PYTHON": sys.executable}
    job = cluster.submit(clone, "--nodes=2", "--time=60", "slurm/train.sh", *overrides, **late)

    # While this job's first rank holds its port, a second job runs on the same hosts.
    port = slurm_port(int(job.number))
    job.wait_for(lambda: cluster.run("ss", "--listening", "--tcp", "-H", f"sport = {port}"))
    cluster.run("scontrol", "update", f"job={job.number}", "TimeLimit=5")
    expected = clone / "one go=yes"
    arguments = ["--nodes=2", "slurm/train.sh", *overrides, f"run_dir={expected}"]
    cluster.submit(clone, *arguments, **UNRENDERED).ends("COMPLETED")
    (clone / "go").touch()

    log = job.ends("COMPLETED", restarts=1).log()
    assert "Stopped and saved at step 1" in log and "Continuing from step 1" in log
    (run,) = (clone / "runs").iterdir()
    assert_same_run(run, expected)
    assert report(run)["images"] == 5
    assert report(run)["heads"] == report(expected)["heads"]
    assert (run / "eval" / "report.html").exists()


def test_a_sweep_trains_each_combination_once(cluster, clone, small):
    sweep = ["slurm/sweep.sh", "experiment=demo", *small, *ON_LENET]
    sweep += ["forest.depth=2,3", "forest.trees=1,2"]
    cluster.submit(clone, NO_GPUS, "--array=0-1", *sweep, **UNRENDERED).ends("COMPLETED")

    runs = sorted(clone.glob("runs/*/*"))
    forests = [RunDir(run).read_config().forest for run in runs]
    shapes = sorted((forest.depth, forest.trees) for forest in forests)
    assert shapes == [(2, 1), (2, 2), (3, 1), (3, 2)]
    assert [(len(metrics(run)), report(run)["images"]) for run in runs] == [(6, 5)] * 4

    again = cluster.submit(clone, NO_GPUS, "--array=0", *sweep, **UNRENDERED).ends("COMPLETED")
    assert again.log().count("is already finished") == 4
    assert [len(RunDir(run).read_provenance()["starts"]) for run in runs] == [1] * 4

    expected = report(runs[0])
    shutil.rmtree(runs[0] / "eval")
    cluster.submit(clone, *ONE_NODE, "slurm/eval.sh", f"run={runs[0]}", **UNRENDERED).ends(
        "COMPLETED"
    )
    assert report(runs[0])["heads"] == expected["heads"]


def test_an_array_shares_a_fair_sweep_and_writes_one_verdict(cluster, clone, tmp_path):
    sweep = ["sweep=fair", "experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz")]
    sweep += ["sweep.rates=2", "sweep.seeds=2", "sweep.growth=0", "train.epochs=2"]
    cluster.submit(clone, NO_GPUS, "--array=0-1", "slurm/sweep.sh", *sweep, **UNRENDERED).ends(
        "COMPLETED"
    )
    (folder,) = clone.glob("runs/fair_probe*")
    chosen = report(folder)["chosen"]
    assert [(each["trials"], each["seeds"]) for each in chosen.values()] == [(2, 2)] * 2


def test_a_node_without_a_usable_gpu_ends_the_job_and_is_named(cluster, clone, small):
    if reason := misfit():
        pytest.skip(reason)
    python = {"DNDFNET_PYTHON": str(HERE / "one_good_node.sh"), "REAL_PYTHON": sys.executable}
    python["PYTHONPATH"] = str(REPOSITORY)
    arguments = ["slurm/train.sh", "experiment=demo", *small, *ON_LENET, "device=auto"]
    log = cluster.submit(clone, "--nodes=2", *arguments, **python).ends("FAILED").log()
    assert log.count("error: On node2: This job has GPUs") == 1 and "make install-cuda12" in log
    assert "On node1" not in log and not (clone / "runs").exists()


def test_the_check_times_real_steps_on_all_ranks_and_leaves_no_run(cluster, clone, small):
    arguments = [*TWO_NODES, "-c1", "slurm/check.sh", "experiment=demo", *small, *ON_LENET]
    job = cluster.submit(clone, *arguments, DNDFNET_PYTHON=sys.executable).ends("COMPLETED")
    assert "hours on 2 ×" in job.log() and "Step 3 took" in job.log()
    assert "in channels_last, and" in job.log() and "ms in channels_first" in job.log()
    assert not (clone / "runs").exists()


def test_a_command_typed_into_the_shell_of_several_tasks_runs_alone(cluster):
    ask = f"{sys.executable} -c 'from dndfnet.runtime.console import *; print(is_one_of_several())'"
    tasks = "srun -N2 -n2 --input=0"
    assert cluster.run("bash", "-c", f'echo "{ask}; true" | {tasks} bash').split() == ["False"]
    assert cluster.run("bash", "-c", f'{tasks} bash -c "{ask}; true"').split() == ["True"] * 2


def test_a_study_suits_a_site_with_rules_of_its_own(cluster, clone, small):
    """It is submitted from inside a job, and its packing may not go to the GPUs' partition."""
    stages = "{data: {kind: pack, gpus: 0}, net: {reads: data}}"
    study = write_study(clone, f"stages: {stages}\nrows: {{Net: {{stage: net}}}}")
    (clone / "slurm/site.sh").write_text("DNDFNET_STAGE_DIR=$SLURM_TMPDIR/dndfnet\n")
    flags = "--hold", "--partition=gpu_only", "--mem-per-cpu=1G", "--cpus-per-gpu=2"
    command = "slurm/reproduce.sh", *flags, study, *small, *ON_LENET
    command += "device=auto", "run_dir=study"
    of_a_job = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_NODE": "7", "TORCHINDUCTOR_CACHE_DIR": "/no"}
    site = {"DNDFNET_PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **of_a_job}
    with pytest.raises(AssertionError, match=r"stages\.data\.sbatch=--partition=NAME"):
        cluster.run(*command, folder=clone, **site)
    said = cluster.run(*command, "stages.data.sbatch=--partition=main", folder=clone, **site)
    cluster.submitted += (numbers := re.findall(r"submitted as job (\d+)", said))
    jobs = [Job(cluster, number, clone) for number in numbers]
    assert [job.field("Partition") for job in jobs] == [["main"], ["gpu_only"], ["gpu_only"]]

    (clone / "slurm/site.sh").write_text(
        f"SLURM_TMPDIR=/node\nDNDFNET_STAGE_DIR=$SLURM_TMPDIR/dndfnet\nDNDFNET_PYTHON='{STAND_IN}'"
    )
    cluster.run("scontrol", "release", numbers[0])
    assert jobs[0].ends("COMPLETED").arguments()[0][-1] == "data.stage_dir=/node/dndfnet"
    assert (
        jobs[0].variable("TORCHINDUCTOR_CACHE_DIR")
        == jobs[0].variable("SLURM_MEM_PER_NODE")
        == [None]
    )


def test_a_study_keeps_to_its_gpus_at_once_though_a_job_is_cancelled(cluster, clone):
    file = STUDY.replace("pilot}", "pilot, seeds: [0, 1]}")
    arguments = write_study(clone, file), write_vectors(clone / "x.npz"), "run_dir=study"

    def submit():
        command = "slurm/reproduce.sh", "--hold", *arguments, "study.gpus_at_once=1"
        said = cluster.run(*command, folder=clone, DNDFNET_PYTHON=sys.executable)
        numbers = dict(re.findall(r"(.+) is submitted as job (\d+)", said))
        cluster.submitted += numbers.values()
        return numbers

    def waited_for(number):
        (dependencies,) = Job(cluster, number, clone).field("Dependency")
        return {*re.findall(r":(\d+)", dependencies)}

    first = submit()
    seeds = [f"Job {seed} of {stage}" for seed in (0, 1) for stage in ("forest", "control")]
    assert [*first] == ["pilot", *seeds, "report"]
    numbers = [*first.values()]
    for place, number in enumerate(numbers):
        assert waited_for(number) == {*numbers[:place]}

    cluster.run("scancel", first["Job 0 of control"])
    second = submit()
    assert [*second] == ["Job 0 of control", "report"]
    assert waited_for(second["Job 0 of control"]) == {*numbers[:-1]} - {first["Job 0 of control"]}


def test_a_job_that_overruns_its_time_limit_comes_back_until_it_is_cancelled(interrupted):
    job = interrupted["overrun"].ends("CANCELLED", restarts=1)
    assert "DUE TO TIME LIMIT" in job.log()


def test_a_blocked_read_and_a_dead_node_lead_to_requeues_and_change_no_bit(cluster, clone, small):
    """It must follow the tests of `interrupted`, since the node takes their jobs with it."""
    settings = [*small, *ON_LENET]
    succeed("data", "pack", *settings, "data.workers=0", f"out={clone}/pack")
    settings += ["experiment=demo", f"data.root={clone}/pack", "data.workers=1", "evaluate=false"]
    settings += ["forest.kernel=torch", "train.epochs=4", "train.eval_train_images=0"]
    settings += ["checkpoint.every_steps=4"]
    python = {"DNDFNET_PYTHON": str(HERE / "struck_node.sh"), "REAL_PYTHON": sys.executable}
    python |= {"PYTHONPATH": str(REPOSITORY), "DNDFNET_OUTAGE_SECONDS": "1", "SLURM_WAIT": "15"}
    job = cluster.submit(
        clone, *TWO_NODES, "-c1", "slurm/train.sh", *settings, "run_dir=struck", **python
    )
    succeed_on(2, "train", *settings, f"run_dir={clone}/calm")

    job.wait_for(lambda: job.log().count("Requeueing") >= 2)
    cluster.run("slurmd", "-c", "-N", "node2")  # as after a reboot
    # Slurm may still be sending its kill for the lost step, which then costs one more start.
    job.wait_for(lambda: job.field("JobState") == ["COMPLETED"])
    blocked, dead, *_ = job.log().split("Requeueing")
    assert "has given nothing" in blocked and blocked.count("exit code 75") == 2
    assert "has no contact" in dead
    assert_same_run(clone / "struck", clone / "calm")


def test_a_study_survives_a_time_limit_and_a_cancelled_stage(cluster, clone):
    file = STUDY.replace("gate: 1.1", "gate: 1.1, tasks: 2").replace("pilot}", "pilot, gpus: 2}")
    file = file.replace("head=softmax", "head=softmax, gpus: 1")
    arguments = [write_study(clone, file), write_vectors(clone / "vectors.npz")]
    study, local = clone / "the 100% study", clone / "local"

    def submit():
        python = {"DNDFNET_PYTHON": str(HERE / "held_stage.sh"), "REAL_PYTHON": sys.executable}
        command = "slurm/reproduce.sh", "--time=60", *arguments, f"run_dir={study}"
        said = cluster.run(*command, folder=clone, OMP_NUM_THREADS="1", **python)
        numbers = dict(re.findall(r"(\w+) is submitted as job (\d+)", said))
        cluster.submitted += numbers.values()
        return {name: Job(cluster, number, study / "logs") for name, number in numbers.items()}

    (clone / "hold-control").touch()
    first = submit()
    assert [*first] == ["pilot", "forest", "control", "report"]
    assert len(first["pilot"].ends("COMPLETED").field("JobState")) == 2
    forest, port = first["forest"], slurm_port(int(first["forest"].number))
    forest.wait_for(lambda: cluster.run("ss", "--listening", "--tcp", "-H", f"sport = {port}"))
    assert [first[name].field("NumNodes")[0][0] for name in ("forest", "control")] == ["2", "1"]
    cluster.run("scancel", first["control"].number)
    first["control"].ends("CANCELLED")
    (clone / "hold-control").unlink()

    second = submit()  # which leaves alone what is done, and what is in the queue
    assert [*second] == ["control", "report"]
    first["report"].ends("CANCELLED")
    cluster.run("scontrol", "update", f"job={forest.number}", "TimeLimit=5")
    succeed("train", *arguments, f"run_dir={local}")
    forest.ends("COMPLETED", restarts=1)
    second["report"].ends("COMPLETED")
    assert report(study)["verdict"] == report(local)["verdict"]
    assert report(study)["pilots"] == report(local)["pilots"]
    assert_same_run(study / "forest", local / "forest", tolerance=1e-4)
