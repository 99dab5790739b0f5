//! Removes spikes: single k-space samples that a discharge or interference made far too large.

use num_complex::Complex32;

use super::axes::sum_coil_energies;
use crate::Grid;

/// A spike has this many times the mean energy of its neighbors. An object of finite size has no such
/// peak, and noise reaches it less than once in ten million samples.
const MIN_ENERGY_RATIO: f32 = 100.0;
/// The neighbors are the acquired samples up to this distance along each axis.
const RADIUS: usize = 3;

/// Sets the spikes of the Cartesian `kspace` to 0, apart from any near its center. Returns their number.
pub fn remove_spikes(kspace: &mut [Complex32], grid: Grid) -> usize {
    let (energies, sizes) = (sum_coil_energies(kspace, grid), grid.sizes());
    let is_spike = |&index: &usize| {
        // The adjacent sample rules out nearly every candidate.
        if energies[index] <= 0.1 * MIN_ENERGY_RATIO * energies[index.saturating_sub(1)] {
            return false;
        }
        let (position, mut sum, mut count) = (grid.unravel_index(index), 0.0, 0);
        for (axis, stride) in grid.strides().into_iter().enumerate() {
            let range =
                position[axis].saturating_sub(RADIUS)..sizes[axis].min(position[axis] + RADIUS + 1);
            for other in range.filter(|&other| other != position[axis]) {
                let energy = energies[index - position[axis] * stride + other * stride];
                (sum, count) = (sum + energy, count + usize::from(energy > 0.0));
            }
        }
        count >= 2 * RADIUS
            && energies[index] * count as f32 > MIN_ENERGY_RATIO * sum
            && (0..3).any(|axis| position[axis].abs_diff(sizes[axis] / 2) > RADIUS)
    };
    let spikes: Vec<usize> = (0..energies.len()).filter(is_spike).collect();
    for coil in kspace.chunks_mut(energies.len()) {
        spikes.iter().for_each(|&index| coil[index] = Complex32::ZERO);
    }
    spikes.len()
}
