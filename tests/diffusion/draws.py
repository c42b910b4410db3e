import torch


class Given:
    """Stands where an `ExampleRandom` does, to put an objective at chosen times."""

    def __init__(self, *values):
        self.values = torch.tensor(values)

    def uniform(self, name):
        return self.values

    normal = uniform
