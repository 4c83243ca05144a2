"""Takes out of an export the codes and statistics that too few people stand behind.

The weights stay as they are. An input whose code is withheld keeps its place without its name, so
rows with listed codes get exactly the inputs that they had in the run.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles
from fedcvr_ray.datasets.reading.cells import TRUTH_WORDS
from fedcvr_ray.datasets.reading.schema_file import load_schema
from fedcvr_ray.datasets.scaling import fixed_scaler
from fedcvr_ray.datasets.schema import Feature, Input, Label, Schema
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.preprocessing import ANY_SITE, WITHHELD, InputRecipe
from fedcvr_ray.results.disclosure import FEWEST_PEOPLE
from fedcvr_ray.results.small_counts import is_small
from fedcvr_ray.study.trained import People, SiteScalers, TrainedModel

_FEW = f"fewer than {FEWEST_PEOPLE} people"


class Shareable(NamedTuple):
    recipe: InputRecipe
    notes: list[str]
    """Sentences for the card: what is withheld, and what that does to a prediction."""


def shareable_recipe(trained: TrainedModel) -> Shareable:
    full, people, notes = trained.data.schema, trained.data.people, []
    rare = _rare_codes(full, people) if people else {}
    unscaled = _features_of_few(full, people) if people else []
    features = dict(full.features)
    for name, levels in rare.items():
        features[name] = _without_codes(features[name], levels)
    for name in unscaled:
        features[name] = replace(features[name], centre=0.0, scale=1.0, range=None, limits=None)
    label = _shareable_label(full.label, people) if people else full.label
    schema = replace(full, features=features, label=label)

    names, inputs = list(features), []
    for one in full.inputs:
        name = names[one.position]
        withheld = one.level in rare.get(name, ()) or name in unscaled
        inputs.append(Input(f"{name}=(withheld)", one.position, WITHHELD) if withheld else one)
    for pooled, result in ((False, "a gap"), (True, "the pooled input (other)")):
        if listed := ", ".join(name for name in rare if features[name].other == pooled):
            notes.append(
                f"Codes that {_FEW} have are withheld from: {listed}. There, any code that this "
                f"export does not list counts as {result}."
            )
    if unscaled:
        notes.append(f"Recorded for {_FEW}, and so always a gap: {', '.join(unscaled)}.")

    # Under the full list of codes, so that there is a constant for each of the model's inputs.
    constants = {name: replace(features[name], codes=full.features[name].codes) for name in names}
    fixed = fixed_scaler(replace(full, features=constants))
    by_schema = np.array([fixed.fill, fixed.centre, fixed.scale])
    if trained.scalers is None:
        recipe = InputRecipe(schema, "fixed", inputs, {ANY_SITE: by_schema}, list(rare))
        return Shareable(recipe, notes)
    scalers, site_notes = _site_scalers(trained, trained.scalers, by_schema)
    return Shareable(InputRecipe(schema, "site", inputs, scalers, list(rare)), notes + site_notes)


def _rare_codes(schema: Schema, people: People) -> dict[str, set[float]]:
    """The bundled schema is published, so leaving out its codes would only mark them as rare."""
    published, rare = load_schema().features, {}
    for name, counts in people.by_code.items():
        feature = schema.features[name]
        levels = {
            level for level, n in zip(feature.levels, counts, strict=True) if n < FEWEST_PEOPLE
        }
        if levels and feature != published.get(name):
            rare[name] = levels
    return rare


def _features_of_few(schema: Schema, people: People) -> list[str]:
    """A public schema's constants are no statistics of the rows."""
    return [
        name for name, count in people.by_feature.items() if is_small(count) and not schema.public
    ]


def _without_codes(feature: Feature, rare: set[float]) -> Feature:
    if feature.words_only or len(rare) == len(feature.levels):
        # Listed words count from 0, so a placeholder keeps the others' numbers.
        words = feature.words if feature.words_only else dict.fromkeys("-", min(rare))
        codes = tuple(
            f"(withheld {place})" if level in rare else word
            for place, (word, level) in enumerate(words.items(), 1)
        )
        return replace(feature, codes=codes)
    if not feature.words and feature.levels != [0, 1]:
        return replace(feature, codes=tuple(code for code in feature.levels if code not in rare))
    # The reader takes "yes" and "no" only where the codes are 0 and 1, so they are now listed.
    own = {word.strip().lower() for word in feature.words}
    truths = TRUTH_WORDS if feature.levels == [0, 1] else {}
    words = feature.words | {word: level for word, level in truths.items() if word not in own}
    return replace(feature, codes={word: code for word, code in words.items() if code not in rare})


def _shareable_label(label: Label, people: People) -> Label:
    """Only each side's total is known, so a side's code is named only if it is the only one."""
    if label.kind == "classes":
        counts = enumerate(zip(label.codes, people.by_label, strict=True), 1)
        classes = [code if n >= FEWEST_PEOPLE else f"(withheld {at})" for at, (code, n) in counts]
        return replace(label, codes=tuple(classes))
    if not label.positive or label == load_schema().label:
        return label
    negative, positive = (
        codes if len(codes) == 1 and count >= FEWEST_PEOPLE else (f"({side} codes withheld)",)
        for side, codes, count in zip(
            ("negative", "positive"), (label.negative, label.positive), people.by_label, strict=True
        )
    )
    return replace(label, negative=negative, positive=positive)


def _site_scalers(
    trained: TrainedModel, own: SiteScalers, by_schema: Doubles
) -> tuple[dict[str, Doubles], list[str]]:
    constants, sites = np.stack([own.fill, own.centre, own.scale], axis=1), trained.data.sites
    if trained.data.people is None:
        return dict(zip(sites, constants, strict=True)), []
    positions = [one.position for one in trained.data.schema.inputs]
    kept, thin = own.people >= FEWEST_PEOPLE, is_small(own.people_by_feature[:, positions])
    if not kept.any():
        raise InputError(
            f"This run scales each site by its own rows, and every site has {_FEW}, whose "
            'statistics an export must not carry. Make the run with preprocessing = "fixed".'
        )
    constants = np.where(thin[:, None], by_schema, constants)
    notes = []
    if not kept.all():
        notes.append(f"A site whose statistics rest on {_FEW} has no scaler here.")
    if thin[kept].any():
        notes.append(
            f"Where {_FEW} at a site have a feature, one of its codes or other than its usual "
            "value, the schema's constants stand in for the site's statistics, so risks there "
            "differ from the run's."
        )
    return {site: constants[i] for i, site in enumerate(sites) if kept[i]}, notes
