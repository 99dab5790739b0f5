//! Linear combinations of receiver coils: compression, and decorrelation of their noise.

use nalgebra::{DMatrix, DVector};
use num_complex::Complex32;

/// Without maps, more coils are compressed to their strongest principal components.
const MAX_VIRTUAL_COIL_COUNT: usize = 12;
/// This fraction of the mean variance is added to each coil's, so that whitening stays stable.
const COVARIANCE_SHRINKAGE: f32 = 0.05;

/// Computes `matrix * matrixᴴ` by real matrix products, which are vectorized.
pub fn multiply_by_adjoint(matrix: &DMatrix<Complex32>) -> DMatrix<Complex32> {
    let [real, imaginary] = [matrix.map(|value| value.re), matrix.map(|value| value.im)];
    let cross = &imaginary * real.transpose();
    (&real * real.transpose() + &imaginary * imaginary.transpose())
        .zip_map(&(&cross - cross.transpose()), Complex32::new)
}

/// Computes the eigenvalues of the Hermitian `matrix` in descending order, and their eigenvectors.
pub fn compute_complex_eigenpairs(matrix: DMatrix<Complex32>) -> (Vec<f32>, DMatrix<Complex32>) {
    let eigen = matrix.symmetric_eigen();
    let mut order: Vec<usize> = (0..eigen.eigenvalues.len()).collect();
    order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
    (
        order.iter().map(|&index| eigen.eigenvalues[index]).collect(),
        eigen.eigenvectors.select_columns(&order),
    )
}

/// Computes the covariance between the coils of `kspace` at the samples `indices`.
pub fn compute_covariance(
    kspace: &[Complex32],
    coil_count: usize,
    indices: &[usize],
) -> DMatrix<Complex32> {
    let sample_count = kspace.len() / coil_count;
    let samples = DMatrix::from_fn(coil_count, indices.len(), |coil, column| {
        kspace[coil * sample_count + indices[column]]
    });
    multiply_by_adjoint(&samples).unscale(indices.len().max(1) as f32)
}

/// Replaces the coils of `values` by the combinations in the rows of `matrix`.
pub fn mix_coils(values: &[Complex32], matrix: &DMatrix<Complex32>) -> Vec<Complex32> {
    let length = values.len() / matrix.ncols();
    let mut mixed = vec![Complex32::ZERO; matrix.nrows() * length];
    for (sums, factors) in mixed.chunks_mut(length).zip(matrix.row_iter()) {
        for (coil, factor) in values.chunks(length).zip(factors.iter()) {
            sums.iter_mut().zip(coil).for_each(|(sum, value)| *sum += factor * value);
        }
    }
    mixed
}

/// Returns the matrix that compresses coils with the signal `covariance`, if there are many.
pub fn build_compression(covariance: DMatrix<Complex32>) -> Option<DMatrix<Complex32>> {
    (covariance.nrows() > MAX_VIRTUAL_COIL_COUNT).then(|| {
        compute_complex_eigenpairs(covariance).1.columns(0, MAX_VIRTUAL_COIL_COUNT).adjoint()
    })
}

/// Returns the matrix that decorrelates noise of `covariance` and keeps its mean variance, unless the
/// noise is nearly uncorrelated.
pub fn build_whitening(covariance: DMatrix<Complex32>) -> Option<DMatrix<Complex32>> {
    let mean_variance = covariance.trace().re / covariance.nrows() as f32;
    let (variances, vectors) = compute_complex_eigenpairs(covariance);
    let compute_gain = |variance: &f32| {
        Complex32::from(
            ((1.0 + COVARIANCE_SHRINKAGE) / (variance / mean_variance + COVARIANCE_SHRINKAGE))
                .sqrt(),
        )
    };
    let gains = DVector::from_iterator(variances.len(), variances.iter().map(compute_gain));
    (variances[0] > 2.0 * variances[variances.len() - 1])
        .then(|| DMatrix::from_diagonal(&gains) * vectors.adjoint())
}
