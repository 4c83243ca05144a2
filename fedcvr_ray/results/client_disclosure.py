"""The rule on small counts for the clients of divided sites."""

import numpy as np

from fedcvr_ray.arrays import Table
from fedcvr_ray.results.small_counts import RowCounts, is_small, kept_rows

_PEOPLE = ("positive_patients", "negative_patients", "fewest_patients", "rarest_patients")
_ROWS = ("rows", "positives", "negatives", "event_free", "unusual")
_FIGURES = ("auc", "auprc", "brier", "log_loss", "mse", "r2", "c_index")
"""Those at a threshold would give away each client's true and false positives."""


def shareable_clients(clients: Table, shared_sites: Table, rule: RowCounts) -> Table:
    """The figures of the clients that are large enough, with no name or count.

    Within each site, the clients that are left out are not small when taken together.
    """

    def columns(names: tuple[str, ...]) -> list[np.ndarray]:
        """In a study of several kinds of label, a run has the others' columns too, all NaN."""
        return [clients[n] for n in names if n in clients and np.isfinite(clients[n]).all()]

    counts = np.array(columns(_ROWS), float)
    counts = np.concatenate([counts, counts[0] - counts[1:]])
    small, hidden = is_small(np.array(columns(_PEOPLE))).any(axis=0), np.ones(counts.shape[1], bool)
    for site in shared_sites["site"][np.isfinite(shared_sites["rows"])].tolist():
        own = clients["site"] == site
        hidden[own] = rule.hidden(small[own], counts[:, own], counts[:, own].sum(axis=1))
    return kept_rows({name: clients[name] for name in _FIGURES if name in clients}, ~hidden)
