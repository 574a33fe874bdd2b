"""Telling a collapse from healthy learning, by comparing a run's latest steps with its own start."""

from argparse import Namespace

from common.logs import Line

WINDOW = 5
SIGNALS = ("score", "score_std", "kl", "entropy", "repetition", "diversity", "answer_length", "finished")


def usable(history: list[Line]) -> list[Line]:
    return [line for line in history if all(line[key] is not None for key in SIGNALS)]


def evidence(history: list[Line], args: Namespace) -> list[str]:
    return []


def drifts(history: list[Line]) -> dict[str, str]:
    return {}


def solved(history: list[Line], args: Namespace) -> bool:
    return False


def last_healthy_step(history: list[Line]) -> int:
    return 0
