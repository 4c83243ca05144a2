import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fedcvr_ray.simd.tracing import traced
from fedcvr_ray.splitmix import mix
from fedcvr_ray.training import noise
from fedcvr_ray.training.batches import shuffled_batch
from fedcvr_ray.training.noise import BLOCKS, WORDS, Moment, add_gaussian, add_noise, key_words

KEY = key_words(b"key", "test")


@traced
def threefry(key, words):
    for at, word in enumerate(noise.threefry(key, [words[at] for at in range(4)])):
        words[at] = word


@traced
def box_muller(first, second, normals):
    normals[0], normals[BLOCKS] = noise.box_muller(
        first.vector(0, BLOCKS), second.vector(0, BLOCKS)
    )


@njit
def encrypt(key, words):
    threefry(key, words)


@njit
def transform(first, second, normals):
    for row in range(len(normals)):
        box_muller(first[row], second[row], normals[row])


def normals(count, key=KEY, moment=(1, 0, 0)):
    values = np.zeros(count, np.float32)
    add_gaussian(values, 1.0, key, Moment(*moment))
    return values.astype(float)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [  # Random123's known answers for threefry4x32 with 20 rounds
        ("0 0 0 0", "0 0 0 0", "9c6ca96a e17eae66 fc10ecd4 5256a7d8"),
        ("ffffffff " * 4, "ffffffff " * 4, "2a881696 57012287 f6c7446e a16a6732"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0 082efa98 ec4e6c89",
            "59cd1dbb b8879579 86b5d00c ac8b6d84",
        ),
    ],
)
def test_threefry_gives_the_published_answers(counter, key, answer):
    words, key, answer = (
        np.array([int(word, 16) for word in text.split()], np.uint32)
        for text in (counter, key, answer)
    )
    encrypt(key, words)
    assert_array_equal(words, answer)


def test_box_muller_is_exact_out_to_the_last_word():
    first, second = np.random.default_rng(0).integers(2**32, size=(2, 64, BLOCKS), dtype=np.uint32)
    first >>= np.arange(64, dtype=np.uint32)[:, None] // 2
    first[0, :2], second[0, :2] = (0, 2**32 - 1), (0, 2**32 - 1)
    found = np.empty((64, 2 * BLOCKS), np.float32)
    transform(first, second, found)
    radius = np.sqrt(-2 * np.log((first * 256.0 + second % 256 + 0.5) / 2**40))
    angle = ((second >> 9) + 0.5) * np.pi / 2**23 - np.pi / 2
    side = np.where(second & 256, 1, -1)
    expected = np.hstack([radius * np.sin(angle), radius * side * np.cos(angle)])
    assert radius.max() > 7.5
    assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_noise_is_normal_with_its_tails():
    values = normals(8_000_000)
    assert abs(values.mean()) < 4 / len(values) ** 0.5
    assert abs(values.var() - 1) < 4 * (2 / len(values)) ** 0.5
    edges = np.array([-np.inf, *np.linspace(-4.5, 4.5, 91), np.inf])
    expected = np.diff(stats.norm.cdf(edges)) * len(values)
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 0.001
    for far in (3, 4, 4.5, 5):
        beyond = int((np.abs(values) > far).sum())
        assert stats.binomtest(beyond, len(values), 2 * stats.norm.sf(far)).pvalue > 0.001


def test_noise_is_independent_across_rounds_clients_steps_keys_and_places():
    count = 200_000
    moments = [(r, c, s) for r in (1, 2) for c in (0, 1, 2, 2**16) for s in (0, 1, 2)]
    draws = [normals(count, moment=moment) for moment in moments]
    draws += [normals(count, key) for key in (*noise.step_keys(b"key"), key_words(b"kez", "test"))]
    draws += [np.roll(draws[0], lag) for lag in (1, BLOCKS, 2 * BLOCKS, 3 * BLOCKS, WORDS)]
    for values in (np.array(draws), np.square(draws)):
        assert np.abs(np.corrcoef(values) - np.eye(len(draws))).max() < 4.5 / count**0.5


@pytest.mark.parametrize("draws", range(1, 9))
def test_a_draw_is_the_same_alone_or_beside_others(draws):
    assert_array_equal(normals(draws * WORDS - 1), normals(12 * WORDS)[: draws * WORDS - 1])


@pytest.mark.parametrize("size", [1, 14, 63, 64, 65, 3009])
def test_each_entry_of_each_client_gets_its_own_noise(size):
    clients, padded = np.arange(2000), np.ones((2000, size + 1), np.float32)
    add_noise(padded[:, :-1], 3.0, b"key", clients, 7)
    assert (padded[:, -1] == 1).all()
    assert_allclose(padded[:, :-1].std(axis=0), 3, rtol=0.08)
    assert_allclose(padded[:, :-1].mean(axis=0), 1, atol=0.35)
    alone = np.ones((1, size), np.float32)
    add_noise(alone, 3.0, b"key", clients[5:6], 7)
    assert_array_equal(alone[0], padded[5, :-1])


@pytest.mark.parametrize(("size", "rate"), [(1, 0.3), (50, 0.02), (200, 0.4), (40, 0.97)])
def test_each_row_joins_a_poisson_batch_independently(size, rate):
    steps, order, scratch = 4000, np.empty(size, np.int64), np.empty(WORDS, np.uint32)
    joined = np.zeros((steps, size))
    for step in range(steps):
        count = noise.poisson_batch(order, size, rate, KEY, Moment(1, 0, step), scratch)
        joined[step, order[:count]] = 1
        assert joined[step].sum() == count
    scores = (joined - rate) / (rate * (1 - rate)) ** 0.5
    assert abs(scores.mean()) < 4 / scores.size**0.5
    assert np.abs(scores.mean(axis=0)).max() < 4.5 / steps**0.5
    assert_allclose(scores.sum(axis=1).var(), size, rtol=0.1)
    assert abs((scores[1:] * scores[:-1]).mean()) < 4 / scores.size**0.5


def test_mix_is_splitmix64():
    assert [mix(0, at) % 2**64 for at in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def batches(size, batch_size, steps, rounds, client=0):
    for round_number in range(1, rounds + 1):
        order = np.zeros(size, np.int64)
        for step in range(steps):
            moment = Moment(round_number, client, step)
            at, count = shuffled_batch(order, size, batch_size, steps, 11, moment)
            yield order[at : at + count].tolist()


def test_epochs_run_on_across_rounds_and_keep_the_short_batch():
    found = list(batches(23, 5, steps=3, rounds=5))
    assert found == list(batches(23, 5, steps=15, rounds=1)) != list(batches(23, 5, 15, 1, 1))
    assert [len(batch) for batch in found] == [5, 5, 5, 5, 3] * 3
    epochs = np.concatenate(found).reshape(3, 23)
    assert (np.sort(epochs) == np.arange(23)).all()
    assert len(np.unique(epochs, axis=0)) == 3


def test_every_order_is_equally_likely():
    epochs = np.concatenate(list(batches(4, 2, steps=4800, rounds=1))).reshape(-1, 4)
    counts = np.unique(epochs, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001
