//! Interprets the ends of the detector: air, whose reading may drift, or a truncated object.

use pgdl_image::statistics::{compute_median, compute_quantiles};
use rayon::prelude::*;

use super::sinogram::Sinogram;

/// The outermost band of this many detectors is compared with the next one.
const BAND_WIDTH: usize = 3;
/// Air reads at most this fraction of the peak.
const MAX_AIR_LEVEL: f64 = 0.25;
/// The variance of a median, relative to that of a mean.
const MEDIAN_VARIANCE: f64 = 1.57;
/// An object that just fills the circle has an excess of under 0.1 detectors, from interpolation.
const MIN_EXCESS: f64 = 0.25;
/// A truncated object is taken to be at most this many times as wide as the detector.
const MAX_WIDTH_RATIO: f64 = 2.0;

/// One end of the detector in one slice.
#[derive(Clone, Copy)]
struct DetectorEnd<'a> {
    slice: &'a [f32],
    width: usize,
    is_last: bool,
}

impl DetectorEnd<'_> {
    /// Computes the median, in each view, of the detectors at `distances` from the end.
    fn compute_medians(self, distances: std::ops::Range<usize>) -> Vec<f32> {
        let range = if self.is_last {
            self.width - distances.end..self.width - distances.start
        } else {
            distances
        };
        self.slice
            .chunks(self.width)
            .map(|view| compute_median(&mut view[range.clone()].to_vec()) as f32)
            .collect()
    }

    /// Returns the quantiles over the views of the level of band `index`: the median and a high one.
    fn measure_band(self, index: usize) -> [f64; 2] {
        compute_quantiles(
            &mut self.compute_medians(index * BAND_WIDTH..(index + 1) * BAND_WIDTH),
            [0.5, 0.95],
        )
    }

    /// Computes the standard error of the difference between the levels of two bands.
    fn compute_standard_error(self, sigma: f64) -> f64 {
        sigma * MEDIAN_VARIANCE * (2.0 / (self.slice.len() / self.width * BAND_WIDTH) as f64).sqrt()
    }

    /// Returns the median level if the end is flat. An object's profile would fall to 0 within half of
    /// the detector's width.
    fn find_flat_level(self, sigma: f64) -> Option<f64> {
        let ([level, _], [inner_level, _]) = (self.measure_band(0), self.measure_band(1));
        ((inner_level - level).abs()
            <= 4.0 * self.compute_standard_error(sigma)
                + level.abs() * BAND_WIDTH as f64 / self.width as f64)
            .then_some(level)
    }

    /// Estimates the reading of air in each view, if that differs significantly from 0.
    fn estimate_air_levels(self, sigma: f64) -> Vec<f32> {
        let [level, high_level] = self.measure_band(0);
        let is_air = |&band: &usize| {
            let [inner_level, inner_high_level] = self.measure_band(band);
            inner_level <= level + 2.0 * self.compute_standard_error(sigma)
                && inner_high_level <= high_level + 0.5 * sigma
        };
        let band_count = 1 + (1..self.width / (8 * BAND_WIDTH)).take_while(is_air).count();
        let mut levels = self.compute_medians(0..band_count * BAND_WIDTH);
        let (view_count, noise_variance) = (
            levels.len() as f64,
            MEDIAN_VARIANCE * sigma * sigma / (band_count * BAND_WIDTH) as f64,
        );
        let [low, median, high] = compute_quantiles(&mut levels.clone(), [0.16, 0.5, 0.84]);
        let variance = (0.5 * (high - low)).powi(2);
        // An object that reaches the end in some views only raises their levels.
        let is_drifting = variance > (1.5 + 10.0 / view_count.sqrt()) * noise_variance
            && high - median < 3.0 * (median - low);
        let gain = if is_drifting { 1.0 - noise_variance / variance } else { 0.0 };
        let offset = if median.abs() > 4.0 * (MEDIAN_VARIANCE * noise_variance / view_count).sqrt()
        {
            median
        } else {
            0.0
        };
        let limit = 4.0 * variance.sqrt();
        levels.iter_mut().for_each(|level| {
            *level = (offset + gain * (f64::from(*level) - median).clamp(-limit, limit)) as f32
        });
        levels
    }
}

impl Sinogram {
    fn get_ends(slice: &[f32], width: usize) -> [DetectorEnd<'_>; 2] {
        [false, true].map(|is_last| DetectorEnd { slice, width, is_last })
    }

    /// Returns whether both ends of the detector are flat and brighter than the middle, as in counts.
    pub fn has_bright_ends(&self) -> bool {
        let (slice, width) = (self.average_slices(usize::MAX), self.grid.width);
        let [min, low, high] = compute_quantiles(&mut slice.clone(), [0.01, 0.1, 0.9]);
        let is_bright = |end: DetectorEnd| {
            let [level, inner_level] = [0, 1].map(|band| end.measure_band(band)[0]);
            let outermost_level = compute_median(&mut end.compute_medians(0..1));
            level > low + 0.8 * (high - low)
                && (level - inner_level).abs() < 0.15 * (high - low)
                && outermost_level > low.midpoint(high)
        };
        let has_contrast =
            high - low > 10.0 * self.estimate_local_sigma() && high > 0.0 && min >= 0.0;
        width >= 8 * BAND_WIDTH
            && has_contrast
            && Self::get_ends(&slice, width).into_iter().all(is_bright)
    }

    /// Subtracts the reading of air, linearly between the ends of the detector that see only air.
    pub fn subtract_air(&mut self) {
        let (width, length, sigma) =
            (self.grid.width, self.get_slice_length(), self.estimate_local_sigma());
        if width < 8 * BAND_WIDTH {
            return;
        }
        let max_level = MAX_AIR_LEVEL * self.estimate_peak();
        self.values.par_chunks_mut(length).for_each(|slice| {
            let is_air = |end: &DetectorEnd| {
                end.find_flat_level(sigma).is_some_and(|level| level < max_level)
            };
            let levels: Vec<_> = Self::get_ends(slice, width)
                .into_iter()
                .filter(is_air)
                .map(|end| end.estimate_air_levels(sigma))
                .collect();
            let Some((first, last)) = levels.first().zip(levels.last()) else { return };
            for (view, (first, last)) in slice.chunks_mut(width).zip(first.iter().zip(last)) {
                view.iter_mut().enumerate().for_each(|(index, value)| {
                    *value -= first + (last - first) * index as f32 / (width - 1) as f32
                });
            }
        });
    }

    /// Estimates by how many detectors the object extends beyond each end. The chord at an end, relative
    /// to the longest one, gives the radius of a uniform cylinder.
    pub fn estimate_truncation(&self) -> usize {
        let (width, peak) = (self.grid.width, self.estimate_peak());
        let noise_level = 3.0 * self.estimate_local_sigma();
        let compute_excess = |end: DetectorEnd| {
            let [level] = compute_quantiles(&mut end.compute_medians(0..1), [0.9]);
            let ratio = if level > noise_level { (level / peak).min(1.0) } else { 0.0 };
            // With an even width, the last detector is one pixel inside the circle that the slice covers.
            let distance = (width - usize::from(end.is_last)) / 2;
            distance as f64 / (1.0 - ratio * ratio).sqrt() - (width / 2) as f64
        };
        let slices = self.values.chunks(self.get_slice_length());
        let excess = slices
            .flat_map(|slice| Self::get_ends(slice, width))
            .map(compute_excess)
            .fold(0.0, f64::max);
        // Real objects are less round than a cylinder.
        if excess < MIN_EXCESS {
            0
        } else {
            (1.5 * excess + 2.0).min(0.5 * (MAX_WIDTH_RATIO - 1.0) * width as f64) as usize
        }
    }
}
