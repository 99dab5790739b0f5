//! Difference-of-Gaussian filters, their local extrema, and the detection threshold.

use std::f64::consts::{PI, TAU};

use pgdl_image::statistics::{TARGET_SAMPLE_COUNT, compute_quantiles, estimate_robust_std};
use rayon::prelude::*;

use crate::Grid;
use crate::analysis::coordinates::to_dvec3;
use crate::analysis::locate::correlation::NoiseCorrelation;
use crate::analysis::locate::fitting::{Decomposition, Gaussian};
use crate::analysis::locate::geometry::{FrameGeometry, iter_neighborhood};
use crate::analysis::locate::statistics::{iter_sample_indices, replace_nan_with_zero};
use crate::filter::apply_gaussian_filter;

/// The standard deviations of the filters, in local units. A Gaussian between two of them keeps
/// over 95% of its z-score.
pub const FILTER_WIDTHS: [f64; 8] = [1.0, 1.6, 2.5, 4.0, 6.3, 10.0, 16.0, 25.0];
/// The ratio of the widths of the two Gaussians. The difference has over 90% of the z-score of a
/// matched filter, and ignores the local background.
const SURROUND_RATIO: f64 = 2.5;
/// Extrema whose sign is not the dominant one are fitted later, as if weaker by this factor. Many
/// are the side lobes of the others.
const MINORITY_SIGN_PRIORITY: f32 = 0.5;
/// Below this skewness, negative extrema are dominant.
const NEGATIVE_SKEWNESS: f64 = -0.05;

/// The response of one filter to a standardized residual, at reduced resolution.
pub struct FilterResponse {
    width: f64,
    values: Vec<f32>,
    grid: Grid,
    strides: [usize; 3],
    /// The robust standard deviation of the response.
    pub empirical_std: f64,
    /// The skewness of the response from its 5%, 50% and 95% quantiles, between -1 and 1.
    pub skewness: f64,
}

/// Divides the residual of `decomposition` by its standard deviation and removes the mean. Invalid
/// voxels become 0.
pub fn standardize_residual(decomposition: &Decomposition) -> Vec<f32> {
    let pairs = decomposition.residual.iter().zip(&decomposition.inverse_sigmas);
    let mut values: Vec<f32> =
        pairs.map(|(residual, inverse_sigma)| residual * inverse_sigma).collect();
    let (sum, count) =
        values.iter().filter(|value| !value.is_nan()).fold((0.0, 0.0), |(sum, count), &value| {
            (sum + f64::from(value.clamp(-10.0, 10.0)), count + 1.0)
        });
    values
        .iter_mut()
        .for_each(|value| *value = replace_nan_with_zero(*value - (sum / count) as f32));
    values
}

/// Computes the standard deviation of the response of the filter of `width` to standardized noise.
pub fn compute_response_std(
    width: f64,
    correlation: &NoiseCorrelation,
    geometry: &FrameGeometry,
) -> f64 {
    correlation.compute_difference_std([width, SURROUND_RATIO * width], geometry)
}

impl FilterResponse {
    /// Filters `standardized`, the standardized residual of `decomposition`, at `width`.
    pub fn new(standardized: &[f32], width: f64, decomposition: &Decomposition) -> Self {
        let geometry = decomposition.geometry;
        let widths = geometry.convert_to_voxels(width);
        let strides = widths.map(|width| ((width / 1.2) as usize).max(1));
        let (mut values, grid) =
            apply_gaussian_filter(standardized, geometry.grid, widths, strides);
        let surround_widths = [0, 1, 2].map(|axis| {
            widths[axis] * (SURROUND_RATIO.powi(2) - 1.0).sqrt() / strides[axis] as f64
        });
        let (surround, _) = apply_gaussian_filter(&values, grid, surround_widths, [1; 3]);
        values.iter_mut().zip(surround).for_each(|(value, surround)| *value -= surround);

        let is_valid = |&index: &usize| {
            let position = grid.unravel_index(index);
            let voxel = [0, 1, 2].map(|axis| position[axis] * strides[axis]);
            !decomposition.residual[geometry.grid.linear_index(voxel)].is_nan()
        };
        let indices = iter_sample_indices(values.len(), TARGET_SAMPLE_COUNT / 2);
        let mut sample: Vec<f32> = indices.filter(is_valid).map(|index| values[index]).collect();
        let [low, median, high] = compute_quantiles(&mut sample, [0.05, 0.5, 0.95]);
        let skewness = (high + low - 2.0 * median) / (high - low).max(f64::MIN_POSITIVE);
        Self { width, values, grid, strides, empirical_std: estimate_robust_std(&sample), skewness }
    }

    /// Returns the sign of the extrema that dominate the response.
    pub fn get_dominant_sign(&self) -> f64 {
        if self.skewness < NEGATIVE_SKEWNESS { -1.0 } else { 1.0 }
    }

    /// Returns a Gaussian of the filter's width at each local extremum whose magnitude exceeds
    /// `min_response`, in the order in which to fit them.
    pub fn find_candidates(&self, min_response: f64, geometry: &FrameGeometry) -> Vec<Gaussian> {
        let is_extremum = |&(index, &value): &(usize, &f32)| {
            value.abs() > min_response as f32
                && iter_neighborhood(self.grid, index).all(|neighbor| {
                    (self.values[neighbor] * value.signum(), neighbor) <= (value.abs(), index)
                })
        };
        let mut extrema: Vec<(usize, &f32)> =
            self.values.par_iter().enumerate().with_min_len(1 << 16).filter(is_extremum).collect();
        let is_negative_dominant = self.get_dominant_sign() < 0.0;
        let get_priority = |value: f32| {
            value.abs()
                * if (value < 0.0) == is_negative_dominant { 1.0 } else { MINORITY_SIGN_PRIORITY }
        };
        extrema.sort_by(|a, b| get_priority(*b.1).total_cmp(&get_priority(*a.1)));
        let build_candidate = |(index, &value): (usize, &f32)| {
            let voxel = to_dvec3(self.grid.unravel_index(index)) * to_dvec3(self.strides);
            Gaussian::new_isotropic(
                value.into(),
                geometry.voxel_to_local * voxel,
                self.width,
                geometry.dimension_count,
            )
        };
        extrema.into_iter().map(build_candidate).collect()
    }
}

/// Computes the z-score that noise in `voxel_count` voxels exceeds with a probability of at most
/// `rate`, with either sign and at any of the filter `widths`.
///
/// The expected number of such extrema for each filter is the leading term of the expected Euler
/// characteristic of a Gaussian random field.
pub fn compute_threshold(
    rate: f64,
    voxel_count: usize,
    widths: &[f64],
    correlation: &NoiseCorrelation,
    geometry: &FrameGeometry,
) -> f64 {
    /// Below this width in voxels, adjacent responses are nearly independent.
    const MIN_SMOOTH_WIDTH: f64 = 0.7;
    /// The fits also optimize the width and the shape, which raises the count by up to this factor.
    const SHAPE_SEARCH_FACTOR: f64 = 2.0;
    let blur_widths = correlation.compute_blur_widths();
    let compute_expected_count = |score: f64| {
        let compute_density = |&width: &f64| -> f64 {
            let axes = geometry.convert_to_voxels(width).into_iter().zip(blur_widths);
            axes.map(|(width, blur_width)| width.hypot(blur_width))
                .filter(|&width| width > MIN_SMOOTH_WIDTH)
                .map(|width| score / (2.0 * PI.sqrt() * width))
                .product()
        };
        let tail_probability = (-0.5 * score * score).exp() / (score * TAU.sqrt());
        2.0 * voxel_count as f64
            * tail_probability
            * widths.iter().map(compute_density).sum::<f64>()
    };
    (200..4000)
        .map(|step| f64::from(step) / 100.0)
        .find(|&score| SHAPE_SEARCH_FACTOR * compute_expected_count(score) <= rate)
        .unwrap_or(40.0)
}
