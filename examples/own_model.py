"""A model of your own: any torch module that returns one logit for each row.

fedcvr tune --model examples/own_model.py:WideAndDeep --width 16 32 --rounds 10
"""

from torch import nn


class WideAndDeep(nn.Module):
    """Logistic regression, plus a small network for what a straight line misses."""

    def __init__(self, features, width=32, dropout=0.2):
        super().__init__()
        self.wide = nn.Linear(features, 1)
        # LayerNorm looks at one row at a time, so every privacy mechanism allows it.
        self.deep = nn.Sequential(
            nn.Linear(features, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, 1),
        )

    def forward(self, rows):
        return self.wide(rows) + self.deep(rows)
