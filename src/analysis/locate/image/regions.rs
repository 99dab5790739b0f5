//! Describes the components that are not Gaussian as regions above half maximum.

use glam::DVec3;

use super::smoothing::compute_local_means;
use crate::analysis::coordinates::flood_fill;
use crate::analysis::locate::fitting::{Decomposition, Gaussian};
use crate::analysis::locate::geometry::{FrameGeometry, iter_neighborhood};

/// The standard deviation of the filter that precedes the thresholding, in local units.
const SMOOTHING_WIDTH: f64 = 1.0;
/// A component below this fraction of the peak to which it climbs is that peak's shoulder.
const MIN_RELATIVE_AMPLITUDE: f64 = 0.3;
/// A Gaussian in a region is a separate peak if the values between them dip below this fraction.
const MAX_SADDLE_RATIO: f32 = 0.8;

/// The connected voxels above half of a peak.
pub struct Region {
    pub peak_index: usize,
    pub amplitude: f64,
    pub voxel_count: usize,
    /// In local coordinates.
    pub center_of_mass: DVec3,
}

/// The smoothed frame without its background, and the regions that have been found in it.
pub struct RegionMap<'a> {
    geometry: &'a FrameGeometry,
    smoothed: Vec<f32>,
    /// For each voxel, the index of its region's peak.
    peak_indices: Vec<Option<usize>>,
}

impl<'a> RegionMap<'a> {
    pub fn new(decomposition: &Decomposition<'a>) -> Self {
        let Decomposition { geometry, corrected, .. } = decomposition;
        let mut smoothed = compute_local_means(
            corrected,
            geometry.grid,
            geometry.convert_to_voxels(SMOOTHING_WIDTH),
        );
        smoothed
            .iter_mut()
            .zip(corrected)
            .filter(|(_, value)| value.is_nan())
            .for_each(|(mean, _)| *mean = 0.0);
        Self { geometry, peak_indices: vec![None; smoothed.len()], smoothed }
    }

    /// Finds the local extremum that is reached from the center of `gaussian` by steepest ascent in
    /// the direction of its sign. Returns its index and magnitude, unless `gaussian` is negligible
    /// there.
    pub fn find_peak(&self, gaussian: &Gaussian) -> Option<(usize, f32)> {
        let get_height = |index: usize| self.smoothed[index] * gaussian.amplitude.signum() as f32;
        // The center can be invalid, as in a saturated spot.
        let mut peak_index = self.geometry.find_nearest_voxel(gaussian.center);
        gaussian.visit_voxels(1.0, self.geometry, |index, _| {
            peak_index =
                if get_height(index) > get_height(peak_index) { index } else { peak_index };
        });
        while let Some(index) = iter_neighborhood(self.geometry.grid, peak_index)
            .filter(|&index| get_height(index) > get_height(peak_index))
            .max_by(|&a, &b| get_height(a).total_cmp(&get_height(b)))
        {
            peak_index = index;
        }
        let height = get_height(peak_index);
        (height > 0.0 && gaussian.amplitude.abs() > MIN_RELATIVE_AMPLITUDE * f64::from(height))
            .then_some((peak_index, height))
    }

    /// Claims the region of the peak at `peak_index`, unless that belongs to a region already.
    pub fn claim_region(&mut self, peak_index: usize) -> Option<Region> {
        let amplitude = self.smoothed[peak_index];
        let voxels = flood_fill(self.geometry.grid, peak_index, |index| {
            let is_member = (0.5..=1.0).contains(&(self.smoothed[index] / amplitude))
                && self.peak_indices[index].is_none();
            if is_member {
                self.peak_indices[index] = Some(peak_index);
            }
            is_member
        });
        let (moment, mass) = voxels.iter().fold((DVec3::ZERO, 0.0), |(moment, mass), &index| {
            let weight = f64::from(self.smoothed[index]);
            (moment + weight * self.geometry.coordinates.map_index_to_local(index), mass + weight)
        });
        (!voxels.is_empty()).then(|| Region {
            peak_index,
            amplitude: amplitude.into(),
            voxel_count: voxels.len(),
            center_of_mass: moment / mass,
        })
    }

    /// Returns whether `gaussian` is part of a region, and not a separate peak.
    pub fn is_absorbed(&self, gaussian: &Gaussian) -> bool {
        let center_index = self.geometry.find_nearest_voxel(gaussian.center);
        self.peak_indices[center_index].is_some_and(|peak_index| {
            let peak = self.geometry.coordinates.map_index_to_local(peak_index);
            let step_count = peak.distance(gaussian.center).ceil().max(1.0);
            (0..step_count as usize).all(|step| {
                let index = self
                    .geometry
                    .find_nearest_voxel(peak.lerp(gaussian.center, step as f64 / step_count));
                self.smoothed[index] / self.smoothed[center_index] > MAX_SADDLE_RATIO
            })
        })
    }
}
