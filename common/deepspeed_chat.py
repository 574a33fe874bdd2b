"""DeepSpeed-Chat's flags."""


def translate(argv: list[str], step: int) -> tuple[list[str], list[str]]:
    return argv, []
