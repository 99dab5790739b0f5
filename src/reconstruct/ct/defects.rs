//! Finds the samples of a sinogram that are no measurements of the object.

use pgdl_image::statistics::{compute_median, estimate_robust_std};
use rayon::prelude::*;

use super::sinogram::Sinogram;
use super::stripes::SCAN_PART_COUNT;
use crate::Grid;

/// An outlier deviates from its neighbors by more than this many standard deviations.
pub const OUTLIER_THRESHOLD: f32 = 6.0;
/// A smaller deviation, relative to the sinogram's peak, is not an outlier even without noise.
const MIN_RELATIVE_DEVIATION: f32 = 0.002;

/// Subtracts from each value the median of the means of its three pairs of neighbors along the detector.
/// This removes slopes, and a single outlier does not affect its neighbors.
fn compute_deviations(values: &[f32], width: usize) -> Vec<f32> {
    let mut deviations = values.to_vec();
    deviations.par_chunks_mut(width).zip(values.par_chunks(width)).with_min_len(32).for_each(
        |(deviations, view)| {
            for (index, deviation) in deviations.iter_mut().enumerate() {
                let [a, b, c] = [1, 2, 3].map(|distance| {
                    match (view.get(index.wrapping_sub(distance)), view.get(index + distance)) {
                        (Some(left), Some(right)) => 0.5 * (left + right),
                        (left, right) => *left.or(right).unwrap_or(&view[index]),
                    }
                });
                *deviation -= a.min(b).max(a.max(b).min(c));
            }
        },
    );
    deviations
}

impl Sinogram {
    /// Removes the weight of stuck and outlying detectors and of outlying samples, and interpolates them.
    /// A feature moves by at most `max_motion` detectors between views.
    pub fn remove_outliers(&mut self, axis_position: Option<f64>, max_motion: usize) {
        let (grid, sigma) = (self.grid, self.estimate_local_sigma() as f32);
        let min_deviation = MIN_RELATIVE_DEVIATION * self.estimate_peak() as f32;
        if grid.height < 2 * SCAN_PART_COUNT || grid.width < 16 {
            return;
        }
        let count_missing =
            |weights: &[f32]| weights.iter().filter(|&&weight| weight == 0.0).count();
        let missing_count = count_missing(&self.weights);
        self.remove_outlying_views();
        self.remove_stuck_detectors(sigma > min_deviation / 10.0);
        self.remove_outlying_detectors(axis_position, min_deviation);
        let (deviations, length) =
            (compute_deviations(&self.values, grid.width), self.get_slice_length());
        let slices = self.weights.par_chunks_mut(length).zip(deviations.par_chunks(length));
        slices.for_each(|(weights, deviations)| {
            // A feature of the object also appears in both adjacent views.
            for (index, deviation) in deviations.iter().enumerate().filter(|(_, deviation)| {
                deviation.abs() > (OUTLIER_THRESHOLD * sigma).max(10.0 * min_deviation)
            }) {
                let (detector, view) = (index % grid.width, index / grid.width);
                let range =
                    detector.saturating_sub(max_motion)..grid.width.min(detector + max_motion + 1);
                let adjacent_views =
                    [view.wrapping_sub(1), view + 1].into_iter().filter(|&view| view < grid.height);
                let lacks_feature = |view: usize| {
                    deviations[view * grid.width..][range.clone()]
                        .iter()
                        .all(|neighbor| 3.0 * neighbor.abs() < deviation.abs())
                };
                if adjacent_views.into_iter().any(lacks_feature) {
                    weights[index] = 0.0;
                }
            }
        });
        log::debug!(
            "{} samples of the sinogram are outliers",
            count_missing(&self.weights) - missing_count
        );
        self.interpolate_missing();
    }

    /// Removes the weight of the views whose sum deviates from that of their neighbors, as when the beam or
    /// the shutter fails.
    fn remove_outlying_views(&mut self) {
        const MIN_RELATIVE_CHANGE: f64 = 0.2;
        let Grid { width, height: view_count, .. } = self.grid;
        let mut sums = vec![0.0; view_count];
        for (row, view) in self.values.chunks(width).enumerate() {
            sums[row % view_count] += view.iter().sum::<f32>();
        }
        let deviations = compute_deviations(&sums, view_count);
        let threshold = (f64::from(OUTLIER_THRESHOLD) * estimate_robust_std(&deviations))
            .max(MIN_RELATIVE_CHANGE * compute_median(&mut sums).abs());
        for (weights, deviation) in self.weights.chunks_mut(width).zip(deviations.iter().cycle()) {
            if f64::from(deviation.abs()) > threshold {
                weights.fill(0.0);
            }
        }
    }

    /// Removes the weight of the detectors that have the same value in all views and lie between two that
    /// do not, if the sinogram `is_noisy`.
    fn remove_stuck_detectors(&mut self, is_noisy: bool) {
        let (width, length) = (self.grid.width, self.get_slice_length());
        for (values, weights) in
            self.values.chunks(length).zip(self.weights.chunks_mut(length)).filter(|_| is_noisy)
        {
            let is_varying = |&detector: &usize| {
                values[detector..].iter().step_by(width).any(|&value| value != values[detector])
            };
            let varying: Vec<usize> = (0..width).filter(is_varying).collect();
            for detector in varying.array_windows().flat_map(|&[left, right]| left + 1..right) {
                weights[detector..].iter_mut().step_by(width).for_each(|weight| *weight = 0.0);
            }
        }
        self.interpolate_missing();
    }
}
