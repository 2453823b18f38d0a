import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import surgery
from tests import tiny

EXAMPLES = Path(__file__).parents[2] / "examples" / "launch"
VARIANTS = {
    "attention": {"micro_batch_size": 1, "clip": 0.01},
    "all": {"train": "all", "gradient_checkpointing": True},
    "lora": {"train": "lora", "data": None},
    "hybrid": {"model": "linear", "teacher": "linear-source", "value_dropout": 0.25, "orthogonality": 1},
}


def two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return [
            "--num_processes",
            "2",
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            str(probe.getsockname()[1]),
        ]


def run(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300
    )


def same_model(first, second):
    """Adam amplifies the rounding of gradients near 0, which depends on the order of their sums."""
    assert_close(tiny.logits(Path(first)), tiny.logits(Path(second)), atol=1e-3, rtol=1e-4)


@pytest.mark.exhaustive
def test_two_processes_replicated_or_sharded_equal_one_and_resume_exactly(job):
    jobs = []
    tiny.hybrid("llama", {1: {}}, "linear")
    for kind, sharded in (("fsdp", True), ("ddp", False)):
        jobs += [
            job | more | {"sharded": sharded, "output": f"{kind}-{name}"} for name, more in VARIANTS.items()
        ]
        broken = job | VARIANTS["all"] | {"sharded": sharded, "output": f"{kind}-resumed", "save_every": 3}
        jobs += [broken | {"stop_at": 5}, broken | {"resume": True}]
    jobs.append(broken | {"sharded": True, "stop_at": 5, "output": "handed-over"})
    jobs.append(job | {"sharded": True, "dtype": "bfloat16", "output": "fsdp-bf16"})
    worker, config = Path(__file__).with_name("worker.py"), ["--config_file", EXAMPLES / "fsdp.yaml"]
    finished = run("accelerate", "launch", *config, *two_processes(), worker, json.dumps(jobs))
    assert finished.returncode == 0, finished.stderr[-5000:]

    for name, more in VARIANTS.items():
        surgery.uptrain(**job | more | {"output": name})
        same_model(f"ddp-{name}", name)
        same_model(f"fsdp-{name}", name)
    reports = {path.stem: json.loads(path.read_text()) for path in Path().glob("*.json")}
    assert reports["ddp-attention"]["held"] == {"student": 1, "teacher": 1, "shared": True}
    for role in ("student", "teacher"):
        assert reports["fsdp-attention"]["held"][role] == pytest.approx(0.5, abs=0.01)
    for kind in ("ddp", "fsdp"):
        assert reports[f"{kind}-resumed"]["resumed_from_step"] == 3
        assert_close(tiny.tensors(Path(f"{kind}-resumed")), tiny.tensors(Path(f"{kind}-all")), atol=0, rtol=0)
    rounded = reports["fsdp-bf16"]["training"]
    assert rounded["after"]["kl"] < 0.9 * rounded["before"]["kl"]

    alone = surgery.uptrain(**job | VARIANTS["all"] | {"output": "handed-over"}, resume=True)
    assert alone.resumed_from_step == 3
    same_model("handed-over", "all")


@pytest.mark.exhaustive
def test_the_command_prints_one_result_under_a_launch(job):
    arguments = [
        job["model"],
        "--data",
        job["data"],
        "--tokens",
        256,
        "--lr",
        "k=1e-3",
        "--lr",
        "2e-3",
        "--json",
    ]
    config = ["--config_file", EXAMPLES / "ddp.yaml"]
    finished = run("accelerate", "launch", *config, *two_processes(), "-m", "surgery", "uptrain", *arguments)
    result = json.loads(finished.stdout)
    assert (result["training"]["processes"], result["batch_size"]) == (2, 2)
    assert finished.stderr.count("Training on") == 1


@pytest.mark.exhaustive
def test_the_one_gpu_script_runs(job, out):
    finished = run(EXAMPLES / "one_gpu.sh", job["model"], job["data"], out, "--tokens", 256)
    assert finished.returncode == 0, finished.stderr[-5000:]
    assert tiny.logits(out).isfinite().all()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_USE_FSDP", "true", "FSDP, which needs GPUs"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "Use plain DDP"),
        ("WORLD_SIZE", "3", "multiple of the 3"),
    ],
)
def test_a_launch_that_cannot_be_honoured_is_refused(job, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.uptrain(**job)
