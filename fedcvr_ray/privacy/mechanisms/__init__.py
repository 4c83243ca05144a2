"""The mechanisms: what each clips, who adds its noise, and when its guarantee holds."""

from fedcvr_ray.privacy.mechanisms.base import Private
from fedcvr_ray.privacy.mechanisms.central import Central
from fedcvr_ray.privacy.mechanisms.local import Local
from fedcvr_ray.privacy.mechanisms.record import Record
from fedcvr_ray.privacy.mechanisms.secure import Secure

MECHANISMS: dict[str, type[Private]] = {
    "local": Local,
    "central": Central,
    "record": Record,
    "secure": Secure,
}
