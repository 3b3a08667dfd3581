"""`spanbench profile`."""


def profile() -> None:
    raise NotImplementedError
