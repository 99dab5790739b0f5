//! Finds the rotation axis, and whether a scan covers a full turn.

use std::f64::consts::PI;

use nalgebra::{Matrix3, Vector3};
use pgdl_image::statistics::sum_deterministic;

use crate::Grid;
use crate::noise::dct;

/// At most this many views are compared with their opposite rays.
const MAX_PAIR_COUNT: usize = 24;
/// The views are smoothed by a Gaussian of this many detectors, so that interpolation does not change
/// their noise.
const SMOOTHING_SIGMA: f64 = 1.5;
/// Opposite rays match if their squared difference is below this fraction of their variance.
const MAX_MISMATCH: f64 = 0.1;
/// In a full turn, mirroring the opposite views reduces their mismatch by more than this factor.
const MIN_MIRROR_GAIN: f64 = 30.0;
/// Likewise, for moving the source of a reversed fan.
const MIN_REVERSAL_GAIN: f64 = 3.0;

/// One slice of a sinogram with its angles in degrees.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub values: &'a [f32],
    pub angles: &'a [f64],
    /// The distance of the source from the axis in detectors, or infinity.
    pub source_distance: f64,
}

/// Views paired with the rays that run opposite to theirs, by detector. Unknown values are NaN.
struct OppositeViews(Vec<[Vec<f32>; 2]>);

impl OppositeViews {
    /// Computes the squared difference between the rays that coincide for an axis at `axis_position`,
    /// relative to their variance.
    fn compute_mismatch(&self, axis_position: f64) -> f64 {
        let (sum, fraction) =
            ((2.0 * axis_position).floor(), (2.0 * axis_position).rem_euclid(1.0) as f32);
        let [mut count, mut total, mut energy, mut error] = [0.0; 4];
        for [view, opposite] in &self.0 {
            for (detector, &value) in view.iter().enumerate() {
                let index = (sum as usize).wrapping_sub(detector);
                if let Some(&[left, right]) = opposite.get(index..index.wrapping_add(2))
                    && let other = left + fraction * (right - left)
                    && !other.is_nan()
                {
                    let [a, b] = [value, other].map(f64::from);
                    (count, total, energy, error) = (
                        count + 2.0,
                        total + a + b,
                        energy + a * a + b * b,
                        error + (a - b).powi(2),
                    );
                }
            }
        }
        Some(error / (energy - total * total / count))
            .filter(|ratio| *ratio >= 0.0)
            .unwrap_or(f64::MAX)
    }

    /// Returns the position from `start` to `end` with the least mismatch.
    fn find_best_axis(&self, [mut start, mut end]: [f64; 2]) -> f64 {
        let mut step_count = ((end - start) as usize).clamp(8, 256);
        loop {
            let step = (end - start) / step_count as f64;
            let candidates = (0..=step_count).map(|index| start + index as f64 * step);
            let best = candidates
                .map(|position| (self.compute_mismatch(position), position))
                .min_by(|a, b| a.0.total_cmp(&b.0));
            let best = best.map_or(start, |(_, position)| position);
            if step < 0.01 {
                return best;
            }
            (start, end, step_count) = (best - step, best + step, 8);
        }
    }
}

impl Scan<'_> {
    fn get_grid(self) -> Grid {
        Grid::plane(self.values.len() / self.angles.len(), self.angles.len())
    }

    fn get_default_axis(self) -> f64 {
        (self.get_grid().width / 2) as f64
    }

    /// Pairs views with the rays that lie `180 + 2γ` degrees further on, for the fan angle `γ`. At the
    /// end of a half turn, those are extrapolated.
    fn pair_opposite_views(self, smoothed: &[f32], axis_position: f64) -> OppositeViews {
        let width = self.get_grid().width;
        let mut views: Vec<(f64, &[f32])> = self
            .angles
            .iter()
            .map(|angle| angle.rem_euclid(360.0))
            .zip(smoothed.chunks(width))
            .collect();
        views.sort_by(|a, b| a.0.total_cmp(&b.0));
        views.dedup_by(|a, b| a.0 - b.0 < 1e-6);
        let step = super::angles::compute_median_step(self.angles);
        let interpolate_ray = |angle: f64, detector: usize| {
            let rank =
                views.partition_point(|view| view.0 <= angle.rem_euclid(360.0)) + 2 * views.len();
            let [a, b, c, d] = [rank - 2, rank - 1, rank, rank + 1].map(|index| {
                let (other, view) = views[index % views.len()];
                ((other - angle + 180.0).rem_euclid(360.0) - 180.0, view[detector])
            });
            let is_near = |[first, second]: &[(f64, f32); 2]| {
                (1e-6..2.5 * step).contains(&(second.0 - first.0))
                    && first.0 < 1.05 * step
                    && second.0 > -1.05 * step
            };
            let pair = [[b, c], [a, b], [c, d]].into_iter().find(is_near);
            pair.map_or(f32::NAN, |[first, second]| {
                first.1 + (second.1 - first.1) * (first.0 / (first.0 - second.0)) as f32
            })
        };
        let build_pair = |&(angle, view): &(f64, &[f32])| {
            let compute_fan_angle = |detector: usize| {
                ((axis_position - detector as f64) / self.source_distance).atan().to_degrees()
            };
            [
                view.to_vec(),
                (0..width)
                    .map(|detector| {
                        interpolate_ray(angle + 180.0 + 2.0 * compute_fan_angle(detector), detector)
                    })
                    .collect(),
            ]
        };
        let paired: Vec<_> =
            views.iter().filter(|view| !interpolate_ray(view.0 + 180.0, 0).is_nan()).collect();
        OppositeViews(
            paired
                .iter()
                .step_by(paired.len().div_ceil(MAX_PAIR_COUNT).max(1))
                .map(|view| build_pair(view))
                .collect(),
        )
    }

    fn smooth_views(self) -> Vec<f32> {
        let mut smoothed = self.values.to_vec();
        dct::apply_gaussian_filter(
            &mut smoothed,
            self.get_grid(),
            [true, false, false],
            SMOOTHING_SIGMA,
        );
        smoothed
    }

    /// Finds the axis in the central half of the detector at which opposite rays match best. Returns it
    /// with their mismatch there, and at the default position.
    fn match_opposite_rays(self) -> (f64, [f64; 2]) {
        let (smoothed, center) = (self.smooth_views(), self.get_default_axis());
        let coarse = self
            .pair_opposite_views(&smoothed, center)
            .find_best_axis([0.5 * center, 1.5 * center]);
        let pairs = self.pair_opposite_views(&smoothed, coarse);
        let position = pairs.find_best_axis([coarse - 2.0, coarse + 2.0]);
        (position, [position, center].map(|position| pairs.compute_mismatch(position)))
    }

    /// Fits a sinusoid to the centroids of the views. Returns its offset and the standard error of that.
    fn fit_centroids(self) -> Option<(f64, f64)> {
        let compute_centroid = |view: &[f32]| {
            let moment: f64 = view
                .iter()
                .enumerate()
                .map(|(index, &value)| index as f64 * f64::from(value))
                .sum();
            moment / view.iter().copied().map(f64::from).sum::<f64>()
        };
        let terms = self
            .angles
            .iter()
            .map(|angle| Vector3::new(1.0, angle.to_radians().cos(), angle.to_radians().sin()));
        let rows: Vec<(Vector3<f64>, f64)> =
            terms.zip(self.values.chunks(self.get_grid().width).map(compute_centroid)).collect();
        let inverse = rows
            .iter()
            .map(|(terms, _)| terms * terms.transpose())
            .sum::<Matrix3<f64>>()
            .try_inverse()?;
        let fit =
            inverse * rows.iter().map(|(terms, centroid)| terms * *centroid).sum::<Vector3<f64>>();
        let squared_error: f64 =
            rows.iter().map(|(terms, centroid)| (centroid - terms.dot(&fit)).powi(2)).sum();
        let standard_error = (inverse[(0, 0)] * squared_error / (rows.len() as f64 - 3.0)).sqrt();
        (rows.len() > 4
            && (fit[0] - self.get_default_axis()).abs() < self.get_default_axis()
            && standard_error.is_finite())
        .then_some((fit[0], standard_error))
    }

    /// Estimates the detector index of the rotation axis: from the centroids of a parallel beam that
    /// covers the object, and otherwise from opposite rays. It is the default unless the data contradict
    /// that.
    pub fn find_rotation_axis(self, is_truncated: bool) -> f64 {
        let default = self.get_default_axis();
        let centroid_fit =
            self.fit_centroids().filter(|_| !is_truncated && self.source_distance.is_infinite());
        if let Some((position, standard_error)) = centroid_fit {
            return if (position - default).abs() > (3.0 * standard_error).max(0.02) {
                position
            } else {
                default
            };
        }
        let (position, [mismatch, default_mismatch]) = self.match_opposite_rays();
        if mismatch < MAX_MISMATCH && default_mismatch > 1.1 * mismatch {
            position
        } else {
            default
        }
    }

    /// Returns whether opposite rays match clearly better with the source on the other side of the axis.
    pub fn is_fan_reversed(self) -> bool {
        let [mismatch, reversed_mismatch] = [1.0, -1.0].map(|sign| {
            Self { source_distance: sign * self.source_distance, ..self }.match_opposite_rays().1[0]
        });
        reversed_mismatch < MAX_MISMATCH && MIN_REVERSAL_GAIN * reversed_mismatch + 1e-5 < mismatch
    }

    /// Returns the mismatch of opposite rays, if it shows that the angles are those of a full turn. Beyond
    /// their noise of `sigma`, opposite views must agree far better when mirrored than as they are.
    pub fn test_full_turn(self, sigma: f64) -> Option<f64> {
        let (smoothed, (_, [mismatch, _])) = (self.smooth_views(), self.match_opposite_rays());
        let pairs = self.pair_opposite_views(&smoothed, self.get_default_axis()).0.into_iter();
        let reversed = OppositeViews(
            pairs.map(|[view, opposite]| [view, opposite.into_iter().rev().collect()]).collect(),
        );
        let unmirrored_mismatch =
            reversed.compute_mismatch(0.5 * (self.get_grid().width - 1) as f64);
        let mean = sum_deterministic(&smoothed, f64::from) / smoothed.len() as f64;
        let variance = sum_deterministic(&smoothed, |value| (f64::from(value) - mean).powi(2))
            / smoothed.len() as f64;
        let noise = sigma * sigma / (2.0 * PI.sqrt() * SMOOTHING_SIGMA) / variance + 1e-6;
        let is_full_turn = unmirrored_mismatch > 4.0 * noise
            && MIN_MIRROR_GAIN * (mismatch - 1.3 * noise) < unmirrored_mismatch;
        (is_full_turn && mismatch < MAX_MISMATCH).then_some(mismatch)
    }
}
