"""`spanbench doctor`."""


def doctor() -> None:
    raise NotImplementedError
