"""Code for using an export without this package, as the card and docs/export.md show it."""

PLAIN_TORCH = """\
import json, torch
from safetensors import safe_open
from safetensors.torch import load_file


def risks(path, rows, site="", module=None):
    \"""Each row is a dict of numbers and codes under the schema's names. Leave gaps out.\"""
    with safe_open(path, "pt") as file:
        preprocessing = json.loads(file.metadata()["preprocessing"])
    state = load_file(path)
    label = preprocessing.get("label", {"kind": "binary"})
    intercepts = state.pop("intercepts") if label["kind"] == "survival" else None
    if module is None:
        layers = []
        for i in range(0, len(state) // 2 * 3, 3):
            outputs, inputs = state[f"{i}.weight"].shape
            layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU(), torch.nn.Dropout()]
        module = torch.nn.Sequential(*layers[:-2])
    module.load_state_dict(state)

    def value(row, one):
        found = next((row[name] for name in one["columns"] if name in row), None)
        if found is None or found in one["gaps"]:
            return torch.nan
        if codes := preprocessing.get("codes", {}).get(one["columns"][0]):
            found = codes["words"].get(found, found)
            if found not in codes["listed"]:
                return one["equals"] == "other" if codes["other"] else torch.nan
        if limits := one.get("limits"):
            found = min(max(found, limits[0]), limits[1])
        return found if one["equals"] is None else found == one["equals"]

    x = [[float(value(row, one)) for one in preprocessing["inputs"]] for row in rows]
    x = torch.tensor(x, dtype=torch.float32).double()
    scaler = {k: x.new_tensor(v) for k, v in preprocessing["scalers"][site].items()}
    x = (torch.where(x.isnan(), scaler["fill"], x) - scaler["centre"]) / scaler["scale"]
    with torch.no_grad():
        outputs = module.eval()(x.float()).reshape(len(x), -1).double()
    if label["kind"] == "number":
        return label["centre"] + label["scale"] * outputs[:, 0]
    if label["kind"] == "survival":  # the risk by the end of each interval
        return 1 - (-outputs - intercepts).sigmoid().cumprod(1)
    return outputs.softmax(1) if label["kind"] == "classes" else outputs[:, 0].sigmoid()
"""
