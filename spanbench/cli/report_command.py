"""`spanbench report`."""


def report() -> None:
    raise NotImplementedError
