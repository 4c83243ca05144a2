import numpy as np
import pytest

from fedcvr_ray.datasets.reading.delimited import read_delimited
from fedcvr_ray.errors import InputError


def test_a_file_of_many_blocks_keeps_its_rows_in_order_and_its_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("fedcvr_ray.datasets.reading.delimited._BLOCK_BYTES", 1000)
    lines, path = ["age,ward", *(f"{row},é{row}" for row in range(20_000))], tmp_path / "site.csv"
    for change in ("15000,é15000", "15000,é15000,,"):
        lines[15_001] = change
        path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        ages, wards = read_delimited(path, ["age"]).columns
        assert np.array_equal(ages.cast("int64"), np.arange(20_000))
        assert wards.to_pylist() == [f"é{row}" for row in range(20_000)]
    path.write_text("\n".join([*lines, "1,2,3"]), "utf-8")
    with pytest.raises(InputError, match="line 20002"):
        read_delimited(path, ["age"])
