"""`spanbench show`."""


def show() -> None:
    raise NotImplementedError
