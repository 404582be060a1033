"""The steps of a randomized SVD of a sparse matrix, on every core."""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal.parallel import ROW_BLOCK_SIZE, compute_row_blocks


def multiply_sparse(matrix: csr_array, vectors: np.ndarray) -> np.ndarray:
    return compute_row_blocks(lambda block: matrix[block] @ vectors, (matrix.shape[0], vectors.shape[1]))


def whiten_vectors(vectors: np.ndarray) -> np.ndarray:
    """Replaces `vectors` in place by their left singular vectors. Null directions become zero columns."""
    eigenvalues, eigenvectors = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
    is_significant = eigenvalues > 1e-6 * eigenvalues[-1]
    scale = is_significant / np.sqrt(np.where(is_significant, eigenvalues, 1))
    transform = (eigenvectors * scale).astype(np.float32)
    for start in range(0, len(vectors), 8 * ROW_BLOCK_SIZE):  # BLAS has its own threads.
        block = vectors[start : start + 8 * ROW_BLOCK_SIZE]
        block[:] = block @ transform
    return vectors
