"""Each of Ray's private names that `connection.py` uses. Run these before allowing a newer Ray."""

import subprocess
import sys
from pathlib import Path

import ray
from ray._private import worker
from ray._private.runtime_env import uv_runtime_env_hook
from ray._raylet import AuthenticationMode, AuthenticationTokenLoader, get_authentication_mode

from fedcvr_ray.distributed.connection import _local_variables, _session

ADDRESSES = """
import ray
from fedcvr_ray.distributed.connection import _session

with _session({}, ENABLE_RAY_CLUSTER=False):
    print(ray.util.get_node_ip_address())
print(ray.util.get_node_ip_address())
"""


def test_a_ray_that_was_imported_earlier_still_takes_the_loopback_address(offline):
    command = [*offline, sys.executable, "-c", ADDRESSES]

    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert said.split() == ["127.0.0.1", "10.77.0.1"]


def test_each_connection_reads_its_own_mode_and_token():
    for token in ("1" * 64, "2" * 64):
        with _session({"RAY_AUTH_MODE": "disabled"}):
            assert get_authentication_mode() == AuthenticationMode.DISABLED
        with _session({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}):
            assert get_authentication_mode() == AuthenticationMode.TOKEN
            assert AuthenticationTokenLoader.instance().get_raw_token() == token


def test_under_uv_the_working_folder_is_not_sent_to_the_workers(monkeypatch):
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: {"working_dir": "."})

    assert worker._maybe_modify_runtime_env({}, False) == {"working_dir": "."}
    with _session({}):
        assert worker._maybe_modify_runtime_env({}, False) == {}


def test_ray_knows_each_internal_setting(tmp_path):
    """Ray ignores a variable that it does not know, so look for the names in its library."""
    settings = [name for name in _local_variables(tmp_path, 1) if not name.isupper()]
    library = Path(ray._raylet.__file__).read_bytes()

    assert settings
    assert [name for name in settings if f"{name}\0".encode() not in library] == []
