"""The task of each kind of label."""

from fedcvr_ray.datasets.schema import Label
from fedcvr_ray.tasks.base import Task
from fedcvr_ray.tasks.binary import Binary
from fedcvr_ray.tasks.classes import Classes
from fedcvr_ray.tasks.number import Number
from fedcvr_ray.tasks.survival import Survival

TASKS: dict[str, type[Task]] = {
    "binary": Binary,
    "classes": Classes,
    "number": Number,
    "survival": Survival,
}


def task_of(label: Label) -> Task:
    return TASKS[label.kind](label)
