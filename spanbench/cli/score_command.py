"""`spanbench score`."""


def score() -> None:
    raise NotImplementedError
