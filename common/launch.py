"""From parsed flags to a running job, and from whatever ends it to a short message and an exit code."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable

import torch
import transformers

from common import logs, memory, ranks, watchdog
from common.errors import InputError, Stop
from common.run import Run


def launch(train: Callable[[Namespace, Run], None], args: Namespace) -> None:
    quieten_libraries()
    logs.notices.clear()
    try:
        with watchdog.watching(args.hang_timeout):
            ranks.start(args)
            memory.keep_freed_memory()
            ranks.seed(args.seed, "weights", same_on_all_ranks=True)
            logs.say(f"step {args.step}: engine {args.engine}, {ranks.size} rank(s), {args.device}, {args.dtype}")
            for notice in args.notices:
                logs.warn(notice, "note")
            with Run(args) as run:
                train(args, run)
    except KeyboardInterrupt:
        sys.exit(130)
    except Stop as stop:
        _end(stop)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        _end(InputError(f"Out of memory in phase '{watchdog.phase}'. {memory.advice(args)}"))


def quieten_libraries() -> None:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module=r"(torch|transformers|accelerate|peft|deepspeed|huggingface_hub)\b|common")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


def _end(stop: Stop) -> None:
    if ranks.first_to_say(str(stop)):
        print(f"{'error' if stop.exit_code == 2 else 'stopped'}: {stop}", file=sys.stderr, flush=True)
    sys.exit(stop.exit_code)
