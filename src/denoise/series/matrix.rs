//! Linear algebra on the Casorati matrix of a series: one row per voxel, one column per frame.

use nalgebra::{DMatrix, DMatrixView, DMatrixViewMut};
use rayon::prelude::*;

/// The covariance is accumulated from blocks of this many rows.
const BLOCK_ROW_COUNT: usize = 2048;
/// One task computes this many columns of a product. It is fixed, so that the result does not
/// depend on the number of threads.
const TASK_COLUMN_COUNT: usize = 8;

/// Computes the eigenvalues of the symmetric `matrix` in descending order, and their eigenvectors.
/// Returns `None` if `matrix` is not finite.
pub fn compute_eigenpairs(matrix: DMatrix<f64>) -> Option<(Vec<f64>, DMatrix<f32>)> {
    let is_finite = matrix.iter().all(|value| value.is_finite());
    let max_iteration_count = 100 * matrix.nrows();
    let eigen = is_finite.then(|| matrix.try_symmetric_eigen(1e-12, max_iteration_count))??;
    let mut order: Vec<usize> = (0..eigen.eigenvalues.len()).collect();
    order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
    let eigenvalues = order.iter().map(|&index| eigen.eigenvalues[index].max(0.0)).collect();
    Some((eigenvalues, eigen.eigenvectors.select_columns(&order).cast()))
}

/// Subtracts from each row of `matrix` its mean.
pub fn center_rows(matrix: &mut DMatrix<f32>) {
    let means = matrix.column_mean();
    matrix.column_iter_mut().for_each(|mut column| column -= &means);
}

/// Computes `output += factor * left * right` in parallel.
pub fn add_product(
    output: &mut DMatrix<f32>,
    factor: f32,
    left: &DMatrix<f32>,
    right: DMatrixView<f32>,
) {
    let row_count = left.nrows();
    let tasks = output.as_mut_slice().par_chunks_mut(row_count * TASK_COLUMN_COUNT).enumerate();
    tasks.for_each(|(task_index, values)| {
        let column_count = values.len() / row_count;
        let right = right.columns(task_index * TASK_COLUMN_COUNT, column_count);
        DMatrixViewMut::from_slice(values, row_count, column_count).gemm(factor, left, &right, 1.0);
    });
}

/// Computes `left * right` in parallel.
pub fn multiply_matrices(left: &DMatrix<f32>, right: DMatrixView<f32>) -> DMatrix<f32> {
    let mut product = DMatrix::zeros(left.nrows(), right.ncols());
    add_product(&mut product, 1.0, left, right);
    product
}

/// Iterates over the frames of `matrix` in parallel.
pub fn iter_frames_mut(matrix: &mut DMatrix<f32>) -> rayon::slice::ChunksMut<'_, f32> {
    let voxel_count = matrix.nrows();
    matrix.as_mut_slice().par_chunks_mut(voxel_count)
}

/// An orthonormal basis of the series axis: the mean, and then the principal components.
pub struct TemporalBasis {
    /// One column per component. A component's image has the same noise as a frame.
    pub vectors: DMatrix<f32>,
    /// The mean square of each component's image, in descending order. It is infinite for the mean.
    pub variances: Vec<f64>,
}

impl TemporalBasis {
    /// Computes the basis of `matrix`, of which all but `valid_count` rows are zero. Returns `None`
    /// if its covariance overflows.
    pub fn new(matrix: &DMatrix<f32>, valid_count: usize) -> Option<Self> {
        const TASK_COUNT: usize = 16;
        let (row_count, frame_count) = matrix.shape();
        let sum_task_blocks = |task_index: usize| {
            let starts = task_index * BLOCK_ROW_COUNT..row_count;
            let mut sum = DMatrix::<f64>::zeros(frame_count, frame_count);
            for start in starts.step_by(TASK_COUNT * BLOCK_ROW_COUNT) {
                let mut block =
                    matrix.rows(start, BLOCK_ROW_COUNT.min(row_count - start)).into_owned();
                center_rows(&mut block);
                sum += (block.transpose() * block).cast::<f64>();
            }
            sum
        };
        let sums: Vec<_> = (0..TASK_COUNT).into_par_iter().map(sum_task_blocks).collect();
        let covariance = sums.into_iter().sum::<DMatrix<f64>>() / valid_count as f64;
        // The constant vector is in the null space. Adding a constant makes it the first component.
        let offset = 2.0 * covariance.trace() / frame_count as f64 + f64::from(f32::MIN_POSITIVE);
        let (mut variances, vectors) = compute_eigenpairs(covariance.add_scalar(offset))?;
        variances[0] = f64::INFINITY;
        Some(Self { vectors, variances })
    }

    /// Counts the components, including the mean, whose variance exceeds `min_variance`.
    pub fn count_components_above(&self, min_variance: f64) -> usize {
        self.variances.partition_point(|&variance| variance > min_variance)
    }

    /// Returns the index of a weak component, which is noise if the frames are redundant. It is not
    /// the weakest, which is zero if two frames are equal.
    pub fn get_noise_index(&self) -> usize {
        (3 * self.variances.len() / 4).max(1)
    }
}
