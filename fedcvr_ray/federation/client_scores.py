"""The final evaluation of a run whose sites are divided, with a score for each client."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Floats, text_column
from fedcvr_ray.datasets.clients.owners import held_out_owners
from fedcvr_ray.evaluation.conclusion import Evaluation
from fedcvr_ray.evaluation.evaluator import Evaluator


def conclude_by_client(
    run: Run,
    evaluator: Evaluator,
    weights: Floats,
    of_sites: Mapping[str, Floats],
    of_clients: Sequence[Floats],
) -> Evaluation:
    """A row is scored with its client's own model, or else its site's, or else the server's."""
    test, dataset, layout = evaluator.test, evaluator.dataset, run.layout
    sites = {site.name: site for site in dataset.sites}
    owners = np.concatenate(
        [
            held_out_owners(sites[name], dataset.schema, run.settings, layout, run.validating)
            for name in test.sites
        ]
    )
    index = np.flatnonzero(owners >= 0)[np.argsort(owners[owners >= 0], kind="stable")]
    clients, firsts = np.unique(owners[index], return_index=True)
    bounds = np.append(firsts, len(index))
    names = text_column(layout.sites)[np.searchsorted(layout.bounds, clients, side="right") - 1]

    logits = run.model.logits(weights[None], test.features)[0]
    if of_sites or of_clients:
        for client, site, (start, stop) in zip(clients, names, pairwise(bounds), strict=True):
            own = of_clients[client] if of_clients else of_sites.get(site, weights)
            rows = index[start:stop]
            logits[..., rows] = run.model.logits(own[None], test.features[rows])[0]
    # Importance is measured site by site, and so needs one model for each site.
    found = (
        evaluator.conclude_logits(logits) if of_clients else evaluator.conclude(weights, of_sites)
    )
    if found.tables and len(clients) and run.settings.score_clients:
        scores = evaluator.by_group(logits, index, bounds)
        found.tables["clients"] = {"site": names, "client": clients} | scores
    return found
