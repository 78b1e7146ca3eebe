import pytest

from tests.support.pool import Pool


@pytest.fixture(scope="package")
def megatron_ranks(tmp_path_factory):
    """`megatron_ranks(n)` is a pool of its own, since Megatron and its stand-ins for CUDA change the whole process."""
    pools = {}

    def pool(size):
        if size not in pools:
            pools[size] = Pool(size, tmp_path_factory.mktemp(f"megatron{size}"))
        return pools[size]

    yield pool
    for each in pools.values():
        each.close()
