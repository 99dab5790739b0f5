//! Classifies an object's intensity pattern by fitting a Gaussian, a step and a wave to it.

use std::f64::consts::TAU;

use glam::DVec3;
use num_complex::Complex32;
use serde::Serialize;

use crate::least_squares::{ParameterBounds, solve_least_squares};

const MIN_SAMPLE_COUNT: usize = 30;
/// A pattern must lower chi-square by this much, which noise does not.
const MIN_CHI_SQUARE_GAIN: f64 = 40.0;
/// In an object of high contrast, a pattern must also explain this fraction of the variance.
const MIN_EXPLAINED_FRACTION: f64 = 0.3;
/// The smallest standard deviation of a pattern, as a fraction of the object's contrast. A fainter
/// one is a background slope or a texture.
const MIN_RELATIVE_AMPLITUDE: f64 = 0.06;
/// A pattern may leave this fraction of the variance unexplained, plus twice the noise variance.
const MAX_UNEXPLAINED_FRACTION: f64 = 0.15;
/// In cycles per radius. A lower frequency cannot be told from a Gaussian or a step.
const FREQUENCY_RANGE: std::ops::Range<f64> = 0.35..2.6;
const FREQUENCY_STEP: f64 = 0.25;
/// The number of samples for the frequency search, which dominates the run time.
const SEARCH_SAMPLE_COUNT: usize = 200;
/// The smallest slope of a step, per radius. A softer step would match a ramp.
const MIN_STEP_SLOPE: f64 = 12.0;

/// The class of an object's intensity pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FieldClass {
    /// No other model fits significantly better than a constant.
    Constant,
    /// An isotropic Gaussian, positive or negative.
    Gaussian,
    /// A plane wave.
    Wave,
    /// Two constant values, separated by a line or a plane.
    Step,
    /// A pattern or a texture that no other model fits.
    Other,
}

/// Classifies `samples`: positions relative to the object's centroid, in radii, and their values.
pub fn classify_field(
    samples: &[(DVec3, f64)],
    dimension_count: usize,
    contrast: f64,
    noise_sigma: f64,
) -> FieldClass {
    let sample_count = samples.len() as f64;
    let mean = samples.iter().map(|(_, value)| value).sum::<f64>() / sample_count;
    let variance =
        samples.iter().map(|(_, value)| (value - mean).powi(2)).sum::<f64>() / sample_count;
    let (standard_deviation, min_amplitude) =
        (variance.sqrt(), MIN_RELATIVE_AMPLITUDE * contrast.abs());
    if samples.len() < MIN_SAMPLE_COUNT || standard_deviation <= min_amplitude {
        return FieldClass::Constant;
    }
    let standardize = |&(point, value): &(DVec3, f64)| (point, (value - mean) / standard_deviation);
    let fitter =
        FieldFitter { samples: samples.iter().map(standardize).collect(), dimension_count };
    let costs = [
        (FieldClass::Gaussian, fitter.fit_gaussian()),
        (FieldClass::Step, fitter.fit_step()),
        (FieldClass::Wave, fitter.fit_wave()),
    ];
    let (class, cost) =
        costs.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are three models");
    let (unexplained_fraction, explained_fraction) =
        (cost / sample_count, 1.0 - cost / sample_count);
    let is_significant = standard_deviation * explained_fraction.max(0.0).sqrt() > min_amplitude
        && sample_count * explained_fraction > MIN_CHI_SQUARE_GAIN * unexplained_fraction
        && (explained_fraction > MIN_EXPLAINED_FRACTION
            || contrast.abs() < 4.0 * standard_deviation);
    if unexplained_fraction > MAX_UNEXPLAINED_FRACTION + 2.0 * noise_sigma.powi(2) / variance {
        FieldClass::Other
    } else if is_significant {
        class
    } else {
        FieldClass::Constant
    }
}

/// Fits patterns to standardized samples. Each `fit_*` returns the sum of squared residuals.
struct FieldFitter {
    samples: Vec<(DVec3, f64)>,
    dimension_count: usize,
}

impl FieldFitter {
    /// Fits `evaluate_pattern(position, vector, scalar)`. Each component of the vector stays within
    /// `max_component` of 0.
    fn fit_pattern(
        &self,
        initial_vector: DVec3,
        max_component: f64,
        scalar_bounds: ParameterBounds,
        evaluate_pattern: impl Fn(DVec3, DVec3, f64) -> f64,
    ) -> f64 {
        let build_bounds = |axis: usize| {
            [
                -max_component,
                initial_vector[axis].clamp(-max_component, max_component),
                max_component,
            ]
        };
        let bounds: Vec<_> =
            (0..self.dimension_count).map(build_bounds).chain([scalar_bounds]).collect();
        let fit = solve_least_squares(&bounds, |parameters| {
            let mut vector = DVec3::ZERO;
            (0..self.dimension_count).for_each(|axis| vector[axis] = parameters[axis]);
            let scalar = parameters[self.dimension_count];
            self.compute_residuals(|position| evaluate_pattern(position, vector, scalar))
        });
        fit.cost
    }

    /// Computes the residuals of a pattern, with its amplitude and offset from linear regression.
    fn compute_residuals(&self, evaluate_pattern: impl Fn(DVec3) -> f64) -> Vec<f64> {
        let pattern: Vec<f64> =
            self.samples.iter().map(|&(position, _)| evaluate_pattern(position)).collect();
        let mean = pattern.iter().sum::<f64>() / pattern.len() as f64;
        let pairs =
            pattern.iter().zip(&self.samples).map(|(model, &(_, value))| (model - mean, value));
        let covariance: f64 = pairs.clone().map(|(model, value)| model * value).sum();
        let amplitude =
            covariance / (pairs.clone().map(|(model, _)| model * model).sum::<f64>() + 1e-12);
        pairs.map(|(model, value)| amplitude * model - value).collect()
    }

    fn fit_gaussian(&self) -> f64 {
        self.fit_pattern(DVec3::ZERO, 1.5, [0.15, 0.55, 1.2], |position, center, width| {
            (-0.5 * position.distance_squared(center) / (width * width)).exp()
        })
    }

    fn fit_step(&self) -> f64 {
        let gradient: DVec3 = self.samples.iter().map(|&(position, value)| position * value).sum();
        let normal = gradient.normalize_or(DVec3::X);
        let evaluate_step = |position: DVec3, normal: DVec3, offset: f64| {
            let distance = position.dot(normal) / normal.length().max(1e-9) - offset;
            let argument = distance * normal.length().max(1.0) * MIN_STEP_SLOPE;
            argument / (1.0 + argument * argument).sqrt()
        };
        let compute_cost = |offset: f64| -> f64 {
            let residuals =
                self.compute_residuals(|position| evaluate_step(position, normal, offset));
            residuals.iter().map(|residual| residual * residual).sum()
        };
        let offsets = (-4..=4).map(|index| 0.2 * f64::from(index));
        let candidates = offsets.map(|offset| (compute_cost(offset), offset));
        let (_, offset) =
            candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are nine offsets");
        self.fit_pattern(normal, 4.0, [-1.5, offset, 1.5], evaluate_step)
    }

    fn fit_wave(&self) -> f64 {
        let (frequency, phase) = self.find_strongest_frequency();
        self.fit_pattern(
            frequency,
            2.0 * FREQUENCY_RANGE.end,
            [-7.0, phase, 7.0],
            |position, frequency, phase| {
                (TAU * position.dot(frequency.clamp_length_min(FREQUENCY_RANGE.start)) + phase)
                    .sin()
            },
        )
    }

    /// Searches a grid of frequencies for the peak of the Fourier transform. Returns that frequency
    /// and the phase of its sine.
    fn find_strongest_frequency(&self) -> (DVec3, f64) {
        let max_index = (FREQUENCY_RANGE.end / FREQUENCY_STEP) as i32;
        let iter_indices =
            |axis: usize| if axis < self.dimension_count { -max_index..=max_index } else { 0..=0 };
        let samples = self.samples.iter().step_by(self.samples.len().div_ceil(SEARCH_SAMPLE_COUNT));
        let compute_phasor = |cycles: f64| Complex32::cis((TAU * cycles) as f32);
        let x_steps: Vec<_> = samples
            .clone()
            .map(|(position, _)| compute_phasor(position.x * FREQUENCY_STEP))
            .collect();
        let (mut peak, mut peak_frequency) = (Complex32::ZERO, DVec3::X);
        for (y, z) in iter_indices(1).flat_map(|y| iter_indices(2).map(move |z| (y, z))) {
            let mut frequency = DVec3::new(0.0, y.into(), z.into()) * FREQUENCY_STEP;
            let mut terms: Vec<_> = (samples.clone())
                .map(|&(position, value)| compute_phasor(position.dot(frequency)) * value as f32)
                .collect();
            while frequency.length() < FREQUENCY_RANGE.end {
                let response: Complex32 = terms.iter().sum();
                if FREQUENCY_RANGE.contains(&frequency.length())
                    && response.norm_sqr() > peak.norm_sqr()
                {
                    (peak, peak_frequency) = (response, frequency);
                }
                terms.iter_mut().zip(&x_steps).for_each(|(term, step)| *term *= step);
                frequency.x += FREQUENCY_STEP;
            }
        }
        (peak_frequency, peak.re.atan2(peak.im).into())
    }
}
