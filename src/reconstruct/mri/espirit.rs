//! Coil sensitivities from the center of k-space, by ESPIRiT (Uecker et al. 2014).

use std::f32::consts::TAU;

use nalgebra::DMatrix;
use num_complex::Complex32;
use pgdl_core::ensure;
use rayon::prelude::*;

use super::coils::{compute_complex_eigenpairs, multiply_by_adjoint};
use crate::error::ReconstructError;
use crate::{Grid, Result};

/// The largest and the least side of the calibration region.
pub const MAX_CALIBRATION_SIZE: usize = 24;
const MIN_CALIBRATION_SIZE: usize = 6;
/// The side of the kernels in 2D and in 3D.
const KERNEL_SIZES: [usize; 2] = [6, 4];
/// Singular values below this fraction of the largest belong to the null space.
const MIN_SINGULAR_VALUE: f32 = 0.02;
/// A voxel whose largest eigenvalue is lower has no signal, and its sensitivities are 0.
const MIN_EIGENVALUE: f32 = 0.7;
const POWER_ITERATION_COUNT: usize = 5;

/// Finds the largest box around the center that is fully sampled in `mask`, and copies it from
/// each coil of `kspace`.
pub fn crop_calibration_region(
    kspace: &[Complex32],
    mask: &[f32],
    grid: Grid,
) -> Result<(Vec<Complex32>, Grid)> {
    let iter_indices = |bounds: [[usize; 2]; 3]| {
        let positions = Grid::from(bounds.map(|[start, end]| end - start)).iter_positions();
        positions.map(move |position| {
            grid.linear_index([0, 1, 2].map(|axis| bounds[axis][0] + position[axis]))
        })
    };
    let mut bounds = grid.sizes().map(|size| [size / 2, size / 2 + 1]);
    for step in 0..6 * MAX_CALIBRATION_SIZE {
        let (axis, mut grown) = (step / 2 % 3, bounds);
        let [start, end] = bounds[axis];
        grown[axis] = if step % 2 == 0 {
            [start.saturating_sub(1), end]
        } else {
            [start, grid.sizes()[axis].min(end + 1)]
        };
        if end - start < MAX_CALIBRATION_SIZE && iter_indices(grown).all(|index| mask[index] > 0.0)
        {
            bounds = grown;
        }
    }
    let region = Grid::from(bounds.map(|[start, end]| end - start));
    ensure!(
        (0..3).all(|axis| region.sizes()[axis] >= MIN_CALIBRATION_SIZE.min(grid.sizes()[axis])),
        ReconstructError::MissingCalibrationRegion { region, min_size: MIN_CALIBRATION_SIZE }
    );
    log::debug!("the calibration region has {region} samples");
    Ok((
        kspace
            .chunks(mask.len())
            .flat_map(|coil| iter_indices(bounds).map(|index| coil[index]))
            .collect(),
        region,
    ))
}

/// Computes the projector onto the signal subspace of the patches of `calibration`, summed along its
/// diagonals. The result has a coil-by-coil matrix for each offset between two voxels of a kernel.
fn compute_kernel_correlations(
    (calibration, region): (&[Complex32], Grid),
    noise_variance: f32,
) -> (Vec<Complex32>, Grid) {
    let coil_count = calibration.len() / region.voxel_count();
    let max_size = KERNEL_SIZES[usize::from(region.sizes().iter().all(|&size| size > 1))];
    let kernel = Grid::from(region.sizes().map(|size| size.div_ceil(2).min(max_size)));
    let origins = Grid::from([0, 1, 2].map(|axis| region.sizes()[axis] - kernel.sizes()[axis] + 1));
    let patches = DMatrix::from_fn(
        kernel.voxel_count() * coil_count,
        origins.voxel_count(),
        |row, column| {
            let index = region.linear_index(origins.unravel_index(column))
                + region.linear_index(kernel.unravel_index(row / coil_count));
            calibration[row % coil_count * region.voxel_count() + index]
        },
    );
    // The smaller of the two Gram matrices has the same eigenvalues.
    let (row_count, column_count) = patches.shape();
    let gram_matrix = multiply_by_adjoint(&if row_count <= column_count {
        patches.clone()
    } else {
        patches.adjoint()
    });
    let (eigenvalues, vectors) = compute_complex_eigenpairs(gram_matrix);
    let noise_edge =
        noise_variance * ((row_count as f32).sqrt() + (column_count as f32).sqrt()).powi(2);
    // The noise variance is an upper bound, and so is a multiple of the median (Gavish and Donoho 2014).
    let threshold = (1.2 * noise_edge)
        .min(8.0 * eigenvalues[eigenvalues.len() / 2])
        .max(MIN_SINGULAR_VALUE.powi(2) * eigenvalues[0]);
    let mut basis = vectors
        .columns(0, eigenvalues.partition_point(|&value| value > threshold).max(1))
        .into_owned();
    if row_count > column_count {
        basis = patches * basis;
        basis.column_iter_mut().for_each(|mut column| _ = column.try_normalize_mut(0.0));
    }
    log::debug!("ESPIRiT keeps {} of {row_count} kernels", basis.ncols());
    let projector = multiply_by_adjoint(&basis);
    let offsets = Grid::from(kernel.sizes().map(|size| 2 * size - 1));
    let mut correlations = vec![Complex32::ZERO; offsets.voxel_count() * coil_count * coil_count];
    for (index, value) in projector.iter().enumerate() {
        let (row, column) = (index % row_count, index / row_count);
        let [first, second] = [row, column].map(|index| kernel.unravel_index(index / coil_count));
        let offset = offsets.linear_index(
            [0, 1, 2].map(|axis| first[axis] + kernel.sizes()[axis] - 1 - second[axis]),
        );
        correlations
            [(offset * coil_count + row % coil_count) * coil_count + column % coil_count] +=
            value / kernel.voxel_count() as f32;
    }
    (correlations, offsets)
}

/// Evaluates the Fourier series of `coefficients`, along their slowest axis of `term_count` centered
/// terms, at `index` of an axis of `size`.
fn evaluate_series(
    coefficients: &[Complex32],
    term_count: usize,
    index: usize,
    size: usize,
) -> Vec<Complex32> {
    let phase = TAU * (index as f32 - (size / 2) as f32) / size as f32;
    let mut sums = vec![Complex32::ZERO; coefficients.len() / term_count];
    let (step, mut phasor) =
        (Complex32::cis(phase), Complex32::cis(-phase * (term_count / 2) as f32));
    for terms in coefficients.chunks(sums.len()) {
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += phasor * term);
        phasor *= step;
    }
    sums
}

/// Estimates the sensitivities on `grid`, coil by coil, with a norm of 1 or 0 in each voxel. The power
/// iteration starts from the low-resolution `coil_images`.
pub fn estimate_maps(
    calibration: (&[Complex32], Grid),
    noise_variance: f32,
    coil_images: &[Complex32],
    grid: Grid,
) -> Vec<Complex32> {
    let (correlations, offsets) = compute_kernel_correlations(calibration, noise_variance);
    let (voxel_count, coil_count) = (grid.voxel_count(), coil_images.len() / grid.voxel_count());
    let mut vectors = vec![Complex32::ZERO; coil_images.len()];
    vectors.par_chunks_mut(grid.width * grid.height * coil_count).enumerate().for_each(
        |(z, plane)| {
            let plane_series = evaluate_series(&correlations, offsets.depth, z, grid.depth);
            plane.par_chunks_mut(grid.width * coil_count).enumerate().for_each(|(y, row)| {
                let row_series = evaluate_series(&plane_series, offsets.height, y, grid.height);
                let mut product = vec![Complex32::ZERO; coil_count];
                for (x, vector) in row.chunks_mut(coil_count).enumerate() {
                    let matrix = evaluate_series(&row_series, offsets.width, x, grid.width);
                    let start =
                        coil_images[grid.linear_index([x, y, z])..].iter().step_by(voxel_count);
                    product.iter_mut().zip(start).for_each(|(element, &value)| *element = value);
                    let mut norm = 0.0;
                    for _ in 0..=POWER_ITERATION_COUNT {
                        norm = product
                            .iter()
                            .map(Complex32::norm_sqr)
                            .sum::<f32>()
                            .sqrt()
                            .max(f32::MIN_POSITIVE);
                        vector
                            .iter_mut()
                            .zip(&product)
                            .for_each(|(element, value)| *element = value / norm);
                        for (element, matrix_row) in
                            product.iter_mut().zip(matrix.chunks(coil_count))
                        {
                            *element = matrix_row.iter().zip(&*vector).map(|(a, b)| a * b).sum();
                        }
                    }
                    if norm < MIN_EIGENVALUE {
                        vector.fill(Complex32::ZERO);
                    }
                }
            });
        },
    );
    (0..coil_count).flat_map(|coil| vectors[coil..].iter().step_by(coil_count)).copied().collect()
}
