"""From many torch calls to one op that is replayed: `torch.compile` and `NPUGraph`."""
