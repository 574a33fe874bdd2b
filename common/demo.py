"""The demo: its data, the settings that suit it, and the default folders through which the steps find each other."""

import os
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from common import folder, ranks, watchdog
from common.errors import InputError
from common.logs import say

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
FOLDERS = {1: "output/sft", 2: "output/reward", 3: "output/ppo"}
SCRIPTS = {1: "step1_sft", 2: "step2_reward", 3: "step3_ppo"}
DATA = Path(__file__).parent / "demo_data"
PRESETS: dict[int, dict[str, Any]] = {  # batch sizes are totals, divided among the ranks
    1: {"per_device_train_batch_size": 16, "max_seq_len": 96, "learning_rate": 1e-4, "num_warmup_steps": 2},
    2: {"per_device_train_batch_size": 8, "max_seq_len": 96, "learning_rate": 1e-4, "max_steps": 20},
    3: {
        "per_device_generation_batch_size": 16,
        "max_prompt_seq_len": 64,
        "max_answer_seq_len": 32,
        "actor_learning_rate": 5e-5,
        "critic_learning_rate": 2e-5,
        "max_steps": 18,
        "eval_steps": 9,
    },
}
LAUNCHER_VARIABLES = re.compile(
    r"(LOCAL_|CROSS_|GROUP_|ROLE_|NODE_)?(RANK|SIZE|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE)_.*"
)


def apply_preset(args: Namespace) -> None:
    args.demo = not args.data_path
    if not args.demo:
        return
    name = "demonstrations" if args.step == 1 else "preferences"
    args.data_path = [str(DATA / f"{name}.jsonl")]
    args.eval_data_path = args.eval_data_path or [str(DATA / f"{name}_eval.jsonl")]
    overridden = {"num_train_epochs": "max_steps", "per_device_training_batch_size": "per_device_generation_batch_size"}
    given = {*args.given, *(overridden.get(flag) for flag in args.given)}
    preset = {flag: value for flag, value in PRESETS[args.step].items() if flag not in given}
    for flag, value in preset.items():
        setattr(args, flag, max(1, value // ranks.launched_size()) if flag.startswith("per_device") else value)
    settings = " ".join(f"--{flag} {getattr(args, flag)}" for flag in preset)
    args.notices.append(f"no --data_path, so this is the demo (one-sentence reviews), with its preset: {settings}")


def default_model(step: int, flag: str, args: Namespace) -> str:
    """The folder that `step` writes by default, for a `flag` that was left out. The demo makes it if need be."""
    path = FOLDERS[step]
    watchdog.beat(watchdog.WAITING)
    with ranks.together():
        if ranks.rank == 0 and args.demo and not args.dry_run and not _finished(path, flag, args):
            if step == 2:
                _ensure(1, "--model_name_or_path to step2_reward.py", args)
            _ensure(step, flag, args)
    watchdog.beat("starting")
    if _finished(path, flag, args):
        return path
    if args.dry_run:
        say(f"{path} does not exist yet, so this dry run uses the tokenizer of {BASE_MODEL}")
        return BASE_MODEL if step == 1 else ""
    raise InputError(f"{path} holds no finished run. Run {SCRIPTS[step]}.py on your data first, or give {flag}.")


def _finished(path: str, flag: str, args: Namespace) -> bool:
    record = folder.read_record(Path(path))
    if record and record["flags"]["demo"] != args.demo and (args.demo or record["status"] == "finished"):
        made, used = ("your own data", "the demo's") if args.demo else ("the demo's data", "your own")
        raise InputError(f"{path} was made from {made}, and this run uses {used}. Give {flag} to choose a model.")
    return record.get("status") == "finished"


def _ensure(step: int, flag: str, args: Namespace) -> None:
    if _finished(FOLDERS[step], flag, args):
        return
    say(f"{FOLDERS[step]} holds no finished run, so {SCRIPTS[step]}.py runs first, on the demo's data.\n")
    environment = {key: value for key, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(key)}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(DATA.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    if ranks.size > 1:  # the other ranks are idle, so the step may use their cores
        environment.pop("OMP_NUM_THREADS", None)
    flags = [f"--{name}={getattr(args, name)}" for name in ("device", "dtype", "seed", "hang_timeout")]
    if code := subprocess.run([sys.executable, "-m", SCRIPTS[step], *flags], env=environment).returncode:
        raise InputError(f"{SCRIPTS[step]}.py ended with exit code {code}; its message is above.")
    say("")
