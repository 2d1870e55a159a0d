"""Clustering on the host with scikit-learn, which is imported on first use because it loads slowly.

Each function is deterministic, and may run in several threads at once.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLASS_COUNT_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3)  # the candidates, relative to the source's class count
SAMPLES_PER_CLASS, MAX_SAMPLE_SIZE = 30, 6000  # 10 images for each cluster of the largest candidate
PERPLEXITY, K_MEANS_STARTS = 30, 10


def estimate_class_count(features: NDArray[np.floating], source_class_count: int, min_sample_size: int) -> int:
    """Return the candidate whose k-means clusters have the best silhouette in the t-SNE of a fixed subsample."""
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.metrics import silhouette_score

    sample_size = min(max(SAMPLES_PER_CLASS * source_class_count, min_sample_size), MAX_SAMPLE_SIZE)
    sample = features[np.sort(np.random.default_rng(0).permutation(len(features))[:sample_size])]
    # A silhouette needs at least two clusters, and more distinct points than clusters.
    distinct_count = len(np.unique(sample, axis=0))
    counts = {max(int(factor * source_class_count), 1) for factor in CLASS_COUNT_FACTORS}
    candidates = sorted(count for count in counts if max(count, 2) < distinct_count)
    if not candidates:
        return 1
    with _thread_limit.use_one_thread():
        perplexity = min(PERPLEXITY, 0.75 * len(sample))
        points = TSNE(perplexity=perplexity, init="pca", random_state=0).fit_transform(sample)

        def compute_silhouette(count: int) -> float:
            k_means = KMeans(max(count, 2), n_init=K_MEANS_STARTS, random_state=0)
            return float(silhouette_score(points, k_means.fit_predict(points)))

        return max(candidates, key=compute_silhouette)


def compute_upper_mean(values: NDArray[np.floating]) -> float:
    """Return the larger mean of a mixture of two Gaussians that is fitted to `values`."""
    from sklearn.mixture import GaussianMixture

    if values.min() == values.max():
        return float(values[0])
    with _thread_limit.use_one_thread():
        return float(GaussianMixture(2, random_state=0).fit(values.astype(np.float64)[:, None]).means_.max())


class _ThreadLimit:
    """Limits scikit-learn to one thread, because its parallel sums depend on the thread count and on their timing.

    OpenMP's limit applies to the calling thread. That of OpenBLAS applies to the process, and only the thread that set
    it can restore it, so a dedicated thread retains it until the last caller has finished.
    """

    def __init__(self) -> None:
        self._executor, self._process_limit, self._caller_count = ThreadPoolExecutor(1), ExitStack(), 0

    @contextmanager
    def use_one_thread(self) -> Iterator[None]:
        self._executor.submit(self._add_caller).result()
        try:
            with _find_thread_pools().limit(limits=1):
                yield
        finally:
            self._executor.submit(self._remove_caller).result()

    def _add_caller(self) -> None:
        if self._caller_count == 0:
            self._process_limit.enter_context(_find_thread_pools().limit(limits=1))
        self._caller_count += 1

    def _remove_caller(self) -> None:
        self._caller_count -= 1
        if self._caller_count == 0:
            self._process_limit.close()


@cache
def _find_thread_pools() -> Any:
    """Search the loaded libraries, which include scikit-learn's once it has been imported."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


_thread_limit = _ThreadLimit()
