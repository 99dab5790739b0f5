//! Validation and quadrature weights of projection angles.

use std::f64::consts::TAU;
use std::path::Path;

use pgdl_core::ensure;
use pgdl_image::statistics::compute_quantiles;

use super::angle_table::{parse_angle, parse_angle_table};
use crate::error::ReconstructError;
use crate::{Error, Result, io};

/// The limit on the number of views and of detectors, which bounds the loops in the GPU shaders.
pub const MAX_VIEW_COUNT: usize = 16_384;

/// Projection angles in degrees, with the rotation direction of scikit-image's `radon`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Angles {
    /// Evenly spaced over `[0, 180)`, or over a full turn if the beam diverges or opposite views match.
    #[default]
    Auto,
    /// Evenly spaced angles in the half-open range `[start, end)`, one per view of the sinogram.
    Range(f64, f64),
    /// The angle of each view.
    List(Vec<f64>),
}

impl Angles {
    /// Returns `view_count` evenly spaced angles in `[0, 180)` degrees.
    pub fn even(view_count: usize) -> Self {
        Self::List(generate_uniform_angles(0.0, 180.0, view_count))
    }

    /// Parses `START:END`, a list of numbers, or a table with row numbers or a column named as the
    /// angle. Decimal commas are recognized, and brackets, quotes and comments after `#` are ignored.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some((start, end)) = text.split_once(':')
            && let (Some(start), Some(end)) = (parse_angle(start), parse_angle(end))
        {
            return Ok(Self::Range(start, end));
        }
        parse_angle_table(text).map(Self::List)
    }

    /// Reads an NPY file, or a text file in the format of [`Angles::parse`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
            let array = io::read(path)?;
            return Ok(Self::List(array.samples().iter().map(|&angle| angle.into()).collect()));
        }
        Self::parse(&crate::settings::read_text(path)?).map_err(|error| Error::in_file(path, error))
    }

    /// Returns the validated angle of each view. `view_count` is that of the sinogram, if there is
    /// one; otherwise a range has 180 views. [`Angles::Auto`] spans `default_range`.
    pub(super) fn resolve_degrees(
        &self,
        view_count: Option<usize>,
        default_range: f64,
    ) -> Result<Vec<f64>> {
        let angles = match *self {
            Self::Auto => generate_uniform_angles(0.0, default_range, view_count.unwrap_or(180)),
            Self::List(ref angles) => angles.clone(),
            Self::Range(start, end) => {
                generate_uniform_angles(start, end, view_count.unwrap_or(180))
            }
        };
        let angle_count = angles.len();
        let view_count = view_count.unwrap_or(angle_count);
        ensure!(
            angle_count == view_count,
            ReconstructError::AngleCountMismatch { angle_count, view_count }
        );
        ensure!(
            (1..=MAX_VIEW_COUNT).contains(&view_count),
            ReconstructError::UnsupportedViewCount { view_count, max_count: MAX_VIEW_COUNT }
        );
        for (index, &angle) in angles.iter().enumerate() {
            ensure!(angle.is_finite(), ReconstructError::NonFiniteAngle { index, angle });
        }
        let span_degrees = angles.iter().copied().fold(f64::MIN, f64::max)
            - angles.iter().copied().fold(f64::MAX, f64::min);
        ensure!(
            view_count < 5 || span_degrees > TAU + 0.01,
            ReconstructError::AngleSpanTooSmall { span_degrees }
        );
        Ok(angles)
    }
}

/// Generates `view_count` evenly spaced angles in `[start, end)`.
pub fn generate_uniform_angles(start: f64, end: f64, view_count: usize) -> Vec<f64> {
    (0..view_count).map(|index| start + (end - start) * index as f64 / view_count as f64).collect()
}

/// Computes the median spacing of the distinct `angles` around the circle, in degrees.
pub fn compute_median_step(angles: &[f64]) -> f64 {
    let mut sorted: Vec<f64> = angles.iter().map(|angle| angle.rem_euclid(360.0)).collect();
    sorted.sort_by(f64::total_cmp);
    let mut steps: Vec<f64> =
        sorted.array_windows().map(|[a, b]| b - a).filter(|&step| step > 1e-6).collect();
    compute_quantiles(&mut steps, [0.5])[0]
}

/// Computes the quadrature weight in radians of each view that `is_used`: half of the gaps to its
/// neighbors, modulo `period` degrees. Gaps are capped, so a missing wedge is not compensated.
pub fn compute_view_weights(
    angles: &[f64],
    period: f64,
    is_used: impl Fn(usize) -> bool,
) -> Vec<f32> {
    let wrap_angle = |view: usize| angles[view].rem_euclid(period);
    let mut views: Vec<usize> = (0..angles.len()).filter(|&view| is_used(view)).collect();
    views.sort_by(|&a, &b| wrap_angle(a).total_cmp(&wrap_angle(b)));
    let mut weights = vec![0.0; angles.len()];
    for (rank, &view) in views.iter().enumerate() {
        let next_view = views[(rank + 1) % views.len()];
        let gap = wrap_angle(next_view) - wrap_angle(view)
            + if rank + 1 == views.len() { period } else { 0.0 };
        let half_gap = (gap.min(4.0 * period / views.len() as f64) / 2.0).to_radians() as f32;
        weights[view] += half_gap;
        weights[next_view] += half_gap;
    }
    weights
}

/// The directions of a scan's views modulo a half turn, as a cumulative histogram.
pub struct AngularCoverage(Vec<f32>);

impl AngularCoverage {
    const BIN_COUNT: usize = 720;

    /// Spreads each view evenly over the typical step to its neighbors on both sides.
    pub fn new(angles: &[f64]) -> Self {
        let step = compute_median_step(angles).max(180.0 / angles.len() as f64).min(180.0);
        let mut counts = vec![0.0; Self::BIN_COUNT];
        let half_width = (step / 180.0 * Self::BIN_COUNT as f64).round().max(1.0) as isize;
        for angle in angles {
            let center = (angle.rem_euclid(180.0) / 180.0 * Self::BIN_COUNT as f64) as isize;
            for offset in -half_width..half_width {
                let bin = (center + offset).rem_euclid(Self::BIN_COUNT as isize);
                counts[bin as usize] += 0.5 / half_width as f32;
            }
        }
        let sums = counts.iter().cycle().take(3 * Self::BIN_COUNT).scan(0.0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        Self(sums.collect())
    }

    /// Computes the number of views per radian within `tolerance` of `direction`. Both are in radians.
    pub fn compute_density(&self, direction: f32, tolerance: f32) -> f32 {
        let bins_per_radian = Self::BIN_COUNT as f32 / std::f32::consts::PI;
        let center = Self::BIN_COUNT
            + (direction * bins_per_radian).rem_euclid(Self::BIN_COUNT as f32) as usize;
        let radius = ((tolerance * bins_per_radian) as usize).clamp(1, Self::BIN_COUNT / 2);
        (self.0[center + radius] - self.0[center - radius]) * bins_per_radian / (2 * radius) as f32
    }
}

/// Computes, for each view and each detector at `offsets` from the axis, the share of a fan-beam ray in
/// the line that it measures. It is 1/2 in a full turn, and varies smoothly in a short scan (Noo et al.
/// 2002).
pub fn compute_redundancy_weights(
    angles: &[f64],
    offsets: &[f64],
    source_distance: f64,
) -> Vec<f32> {
    const TAPER_DEGREES: f64 = 20.0;
    let mut sorted: Vec<f64> = angles.iter().map(|angle| angle.rem_euclid(360.0)).collect();
    sorted.sort_by(f64::total_cmp);
    sorted.push(sorted[0] + 360.0);
    let gaps = sorted.array_windows().map(|&[last, first]| (first - last, first));
    let (gap, first) = gaps.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let step = compute_median_step(angles);
    let compute_coverage = |angle: f64| {
        let position = (angle - first + 0.5 * step).rem_euclid(360.0);
        let distance = position.min(360.0 - gap + step - position);
        if gap <= 4.0 * step { 1.0 } else { crate::noise::smoothstep(0.0, TAPER_DEGREES, distance) }
    };
    let compute_share = |angle: f64, offset: f64| {
        let opposite = angle + 180.0 + 2.0 * (offset / source_distance).atan().to_degrees();
        (compute_coverage(angle) / (compute_coverage(angle) + compute_coverage(opposite) + 1e-12))
            as f32
    };
    angles
        .iter()
        .flat_map(|&angle| offsets.iter().map(move |&offset| compute_share(angle, offset)))
        .collect()
}
