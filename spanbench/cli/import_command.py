"""`spanbench import`."""


def import_trace() -> None:
    raise NotImplementedError
