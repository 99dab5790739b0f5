//! Estimates the noise of measurements that are the voxels of an image, some of which may be missing.

use nalgebra::{DMatrix, SMatrix, SVector};
use pgdl_image::statistics::{compute_quantiles, find_level_spacing, sample_valid_values};
use rayon::prelude::*;

use super::data_term::DataTerm;
use super::prior::VarianceLaw;
use crate::denoise::{AnalysisOptions, FrameInput};
use crate::inference::SliceLayout;
use crate::noise::{Noise, VarianceModel};
use crate::{Denoiser, Device, Grid, Result};

/// The number of coefficients of a cubic polynomial in two variables.
const CUBIC_TERM_COUNT: usize = 10;
/// The windows of the cubic fits are sized to contain this many measured voxels on average.
const TARGET_WINDOW_SAMPLE_COUNT: f64 = 22.0;
/// The approximate number of windows that are fitted in a large image.
const MAX_WINDOW_COUNT: usize = 6000;

/// With fewer measured voxels, only the level of the noise is estimated.
const MIN_MEASURED_FRACTION: f64 = 0.75;
/// Noise with a higher correlation along all axes is the smooth detail of a noise-free image.
const MAX_CORRELATION: f64 = 0.9;
/// Limits the ratio between the mean variance and that of any voxel.
const MAX_VARIANCE_RATIO: f64 = 20.0;

/// Sets the sigma and the weights of `data`, the voxels of an image. Returns the noise, and how its
/// variance follows the signal if it does. A given `sigma` implies white noise. If the image
/// `is_blurred`, no fine detail can pass for noise.
pub fn estimate_voxel_noise(
    device: &Device,
    data: &mut DataTerm,
    slice_layout: SliceLayout,
    sigma: Option<f64>,
    is_blurred: bool,
) -> Result<(Noise, Option<VarianceLaw>)> {
    if let Some(sigma) = sigma {
        data.set_sigma(sigma);
        return Ok((Noise::new_white(data.sigma), None));
    }
    let voxels = data.values.iter().zip(&data.weights);
    let values: Vec<f32> =
        voxels.map(|(&value, &weight)| if weight > 0.0 { value } else { f32::NAN }).collect();
    let (grid, measured_fraction) =
        (slice_layout.image_grid(), data.count_measurements() as f64 / values.len() as f64);
    let analysis = Denoiser::new(device, Default::default())
        .analyze_frame(FrameInput::new(&values, slice_layout), AnalysisOptions::default());
    if let Ok(analysis) = &analysis
        && measured_fraction > MIN_MEASURED_FRACTION
        && (is_blurred
            || !analysis.noise.is_white()
                && analysis
                    .noise
                    .correlation()
                    .iter()
                    .any(|&correlation| correlation < MAX_CORRELATION))
    {
        let noise = analysis.noise.clone();
        log::debug!("{noise}, at a peak of 1 to 2");
        data.sigma = noise.sigma;
        // The rounding of a noisy value has this variance, on average over its fractional part. Sparse
        // counts are not rounded, and have less.
        let min_variance = (find_level_spacing(&mut sample_valid_values(&values)).powi(2) / 6.0)
            .min(data.compute_rms(&data.values).powi(2));
        let law = build_variance_law(&noise, &values, min_variance);
        if law.is_some() || noise.variation() != [1.0; 2] {
            let mean_variance = noise.sigma.powi(2).max(min_variance);
            data.sigma = mean_variance.sqrt();
            for (weight, sigma) in data.weights.iter_mut().zip(analysis.compute_noise_map(&values))
            {
                let variance = f64::from(sigma).powi(2).max(min_variance);
                let ratio = if sigma > 0.0 { mean_variance / variance } else { 1.0 };
                *weight *= ratio.min(MAX_VARIANCE_RATIO) as f32;
            }
        }
        return Ok((noise, law));
    }
    // Signal can only bias an estimator upward, so the smallest estimate is the best.
    let estimate_plane = |axes| {
        [
            estimate_sigma_from_cubic_fits(&values, grid, axes, measured_fraction),
            estimate_sigma_from_patches(&values, grid, axes),
        ]
    };
    let block_sigma = analysis.map(|analysis| analysis.noise.sigma);
    let sigmas = [[0, 1], [0, 2], [1, 2]].into_iter().flat_map(estimate_plane).flatten();
    data.sigma = sigmas
        .chain(block_sigma.as_ref().ok().copied())
        .reduce(f64::min)
        .map_or(block_sigma, Ok)?;
    Ok((Noise::new_white(data.sigma), None))
}

/// Converts photon `noise` to a law that is centered on the darkest `values`.
fn build_variance_law(noise: &Noise, values: &[f32], min_variance: f64) -> Option<VarianceLaw> {
    let VarianceModel::Poisson { offset, min_signal, .. } = noise.variance_model else {
        return None;
    };
    let ([dark_level], mean) =
        (compute_quantiles(&mut sample_valid_values(values), [0.02]), noise.mean_signal);
    let center = dark_level.max(min_signal).max(offset);
    let min_ratio = (min_variance / noise.sigma.powi(2)).max(MAX_VARIANCE_RATIO.recip());
    let doubling_distance = (center - offset).max((mean - offset) * min_ratio);
    (doubling_distance > 0.0).then_some(VarianceLaw { center, doubling_distance, mean })
}

/// Estimates the noise sigma from the smallest principal component of the complete 3x2 patches along
/// `axes`, which periodic texture does not reach. Returns `None` if there are too few.
fn estimate_sigma_from_patches(values: &[f32], grid: Grid, axes: [usize; 2]) -> Option<f64> {
    const PATCH: Grid = Grid::plane(3, 2);
    const MIN_PATCH_COUNT: usize = 200;
    let read_patch = |start: usize| {
        let position = grid.unravel_index(start);
        let is_inside =
            (0..2).all(|i| position[axes[i]] + PATCH.sizes()[i] <= grid.sizes()[axes[i]]);
        let get_value = |[i, j, _]: [usize; 3]| {
            values[start + i * grid.strides()[axes[0]] + j * grid.strides()[axes[1]]]
        };
        let patch: [f32; PATCH.voxel_count()] = is_inside
            .then(|| std::array::from_fn(|index| get_value(PATCH.unravel_index(index))))?;
        (patch.iter().all(|value| !value.is_nan()) && patch.iter().any(|&value| value != patch[0]))
            .then_some(patch)
    };
    let patches: Vec<_> =
        (0..values.len()).step_by((values.len() >> 16) | 1).filter_map(read_patch).collect();
    if patches.len() < MIN_PATCH_COUNT {
        return None;
    }
    let matrix =
        DMatrix::from_column_slice(PATCH.voxel_count(), patches.len(), patches.as_flattened())
            .cast::<f64>();
    let variance = (&matrix * matrix.transpose()).symmetric_eigenvalues().min().max(0.0)
        / patches.len() as f64;
    // The lower edge of the Marchenko-Pastur law.
    Some(variance.sqrt() / (1.0 - (PATCH.voxel_count() as f64 / patches.len() as f64).sqrt()))
}

/// Estimates the noise sigma from the lower quartile of the residual variances of cubic fits,
/// in square windows along `axes`. Returns `None` if too few windows have enough measured
/// voxels.
fn estimate_sigma_from_cubic_fits(
    values: &[f32],
    grid: Grid,
    axes: [usize; 2],
    measured_fraction: f64,
) -> Option<f64> {
    let window_size =
        ((TARGET_WINDOW_SAMPLE_COUNT / measured_fraction).sqrt().ceil() as usize).min(24);
    let window_starts =
        (0..values.len()).into_par_iter().step_by((values.len() / MAX_WINDOW_COUNT) | 1);
    let fits: Vec<WindowFit> = window_starts
        .filter_map(|start| fit_cubic_to_window(values, grid, axes, start, window_size))
        .collect();
    if fits.len() < 8 {
        return None;
    }
    // Constant windows are background that software has filled in, and carry no noise.
    let mut variances: Vec<f64> =
        fits.iter().filter(|fit| !fit.is_constant).map(|fit| fit.variance).collect();
    if variances.is_empty() {
        return Some(0.0);
    }
    let quartile_rank = variances.len() / 4;
    Some(variances.select_nth_unstable_by(quartile_rank, f64::total_cmp).1.sqrt())
}

/// The result of a cubic fit to one window.
struct WindowFit {
    /// The residual variance, scaled so that its lower quartile under noise is the noise variance.
    variance: f64,
    is_constant: bool,
}

/// Fits a cubic by least squares to the non-NaN `values` in the square window along `axes` whose
/// first voxel has index `start`. Returns `None` if the window leaves `grid` or has too few
/// samples.
fn fit_cubic_to_window(
    values: &[f32],
    grid: Grid,
    axes: [usize; 2],
    start: usize,
    window_size: usize,
) -> Option<WindowFit> {
    if axes.iter().any(|&axis| grid.unravel_index(start)[axis] + window_size > grid.sizes()[axis]) {
        return None;
    }
    let mut gram_matrix = SMatrix::<f64, CUBIC_TERM_COUNT, CUBIC_TERM_COUNT>::identity() * 1e-10;
    let mut right_hand_side = SVector::<f64, CUBIC_TERM_COUNT>::zeros();
    let (mut first_value, mut sum_of_squares, mut sample_count) = (None, 0.0, 0);
    for [i, j, _] in Grid::plane(window_size, window_size).iter_positions() {
        let value =
            f64::from(values[start + i * grid.strides()[axes[0]] + j * grid.strides()[axes[1]]]);
        if !value.is_nan() {
            let [x, y] = [i, j].map(|index| (2 * index + 1) as f64 / window_size as f64 - 1.0);
            let monomials = SVector::from([
                1.0,
                x,
                y,
                x * x,
                x * y,
                y * y,
                x * x * x,
                x * x * y,
                x * y * y,
                y * y * y,
            ]);
            let value = value - *first_value.get_or_insert(value);
            gram_matrix += monomials * monomials.transpose();
            right_hand_side += monomials * value;
            sum_of_squares += value * value;
            sample_count += 1;
        }
    }
    if sample_count < CUBIC_TERM_COUNT + 6 {
        return None;
    }
    let degrees_of_freedom = (sample_count - CUBIC_TERM_COUNT) as f64;
    let coefficients = gram_matrix.cholesky()?.solve(&right_hand_side);
    let residual_sum_of_squares = (sum_of_squares - right_hand_side.dot(&coefficients)).max(0.0);
    // The lower quartile of the reduced chi-square, in the Wilson-Hilferty approximation.
    let cube_root_variance = 2.0 / (9.0 * degrees_of_freedom);
    let quartile = (1.0 - cube_root_variance - 0.6745 * cube_root_variance.sqrt()).powi(3);
    Some(WindowFit {
        variance: residual_sum_of_squares / degrees_of_freedom / quartile,
        is_constant: sum_of_squares == 0.0,
    })
}
