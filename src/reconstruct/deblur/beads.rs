//! Measures a PSF from an image of beads: finds them, centers them and averages them.

use glam::DVec3;
use pgdl_core::to_dvec3;
use pgdl_image::statistics::compute_median;
use rayon::prelude::*;

use crate::Grid;
use crate::noise::dct;

/// The voxels of one bead are connected above this fraction of the brightest voxel.
const CONNECTION_LEVEL: f32 = 0.15;
/// A bead whose half-maximum volume differs from the median by more than this factor is a cluster or
/// a hot pixel.
const MAX_VOLUME_RATIO: f64 = 1.5;
/// With several beads, the PSF extends this many FWHMs from its center.
const RADIUS_IN_FWHMS: f64 = 3.0;
/// Only the brightest beads are averaged.
const MAX_BEAD_COUNT: usize = 100;

struct Bead {
    center: DVec3,
    peak: f32,
    /// The number of voxels above half of the peak, and their extent along each axis.
    volume: usize,
    widths: DVec3,
    is_clipped: bool,
}

impl Bead {
    /// Measures the bead whose voxels in `values` are `indices`.
    fn new(values: &[f32], grid: Grid, indices: &[usize]) -> Self {
        let peak = indices.iter().map(|&index| values[index]).fold(0.0, f32::max);
        let (mut moment, mut mass, mut volume, mut min, mut max) =
            (DVec3::ZERO, 0.0, 0, DVec3::MAX, DVec3::MIN);
        for &index in indices.iter().filter(|&&index| values[index] > 0.5 * peak) {
            let (position, weight) =
                (to_dvec3(grid.unravel_index(index)), f64::from(values[index] - 0.5 * peak));
            (moment, mass, volume) = (moment + weight * position, mass + weight, volume + 1);
            (min, max) = (min.min(position), max.max(position));
        }
        let is_clipped = (0..3).any(|axis| {
            grid.sizes()[axis] > 1
                && (min[axis] == 0.0 || max[axis] == (grid.sizes()[axis] - 1) as f64)
        });
        Self { center: moment / mass, peak, volume, widths: max - min + 1.0, is_clipped }
    }
}

/// Finds the connected components of the `values` above `threshold`, brightest first.
fn find_beads(values: &[f32], grid: Grid, threshold: f32) -> Vec<Bead> {
    let mut is_unvisited: Vec<bool> = values.iter().map(|&value| value > threshold).collect();
    let mut beads = Vec::new();
    for seed in 0..values.len() {
        let mut indices: Vec<usize> =
            std::mem::take(&mut is_unvisited[seed]).then_some(seed).into_iter().collect();
        let mut next = 0;
        while let Some(&index) = indices.get(next) {
            next += 1;
            for (axis, position) in grid.unravel_index(index).into_iter().enumerate() {
                let stride = grid.strides()[axis];
                let neighbors = [
                    (position > 0).then(|| index - stride),
                    (position + 1 < grid.sizes()[axis]).then(|| index + stride),
                ];
                indices.extend(
                    neighbors
                        .into_iter()
                        .flatten()
                        .filter(|&neighbor| std::mem::take(&mut is_unvisited[neighbor])),
                );
            }
        }
        beads.extend((!indices.is_empty()).then(|| Bead::new(values, grid, &indices)));
    }
    beads.sort_by(|a, b| b.peak.total_cmp(&a.peak));
    beads
}

/// Interpolates `values` at `point` with the Catmull-Rom spline, or returns `None` outside `grid`.
fn interpolate_cubic(values: &[f64], grid: Grid, point: DVec3) -> Option<f64> {
    let last = to_dvec3(grid.sizes()) - 1.0;
    let [xs, ys, zs] = [0, 1, 2].map(|axis| {
        let (floor, t) = (point[axis].floor(), point[axis] - point[axis].floor());
        let weights = [
            -t * (1.0 - t).powi(2),
            2.0 + t * t * (3.0 * t - 5.0),
            t * (1.0 + t * (4.0 - 3.0 * t)),
            t * t * (t - 1.0),
        ];
        [0, 1, 2, 3].map(|tap| {
            ((floor + tap as f64 - 1.0).clamp(0.0, last[axis]) as usize, 0.5 * weights[tap])
        })
    });
    let sum_row = |y: usize, z: usize| {
        xs.iter().map(|&(x, weight)| weight * values[grid.linear_index([x, y, z])]).sum::<f64>()
    };
    let sum_plane = |z: usize| ys.iter().map(|&(y, weight)| weight * sum_row(y, z)).sum::<f64>();
    (point == point.clamp(DVec3::ZERO, last))
        .then(|| zs.iter().map(|&(z, weight)| weight * sum_plane(z)).sum())
}

/// Returns the centered mean of the beads in `values`, without the background. Returns `None` if
/// `values` is a PSF that is already centered, or has no bead.
pub fn average_beads(values: &[f64], grid: Grid) -> Option<(Vec<f64>, Grid)> {
    let mut smoothed: Vec<f32> = values.iter().map(|&value| value as f32).collect();
    let background = compute_median(&mut smoothed.clone());
    smoothed.iter_mut().for_each(|value| *value -= background as f32);
    dct::apply_gaussian_filter(&mut smoothed, grid, [true; 3], 1.0);
    let peak = smoothed.iter().copied().fold(0.0, f32::max);
    let noise_level = 6.0
        * compute_median(&mut smoothed.iter().map(|value| value.abs()).collect::<Vec<_>>()) as f32;
    let beads = find_beads(&smoothed, grid, (CONNECTION_LEVEL * peak).max(noise_level));
    let mut volumes: Vec<f32> =
        beads.iter().filter(|bead| !bead.is_clipped).map(|bead| bead.volume as f32).collect();
    let median_volume = compute_median(&mut volumes);
    let is_single_bead = |bead: &&Bead| {
        !bead.is_clipped && (bead.volume as f64 / median_volume).ln().abs() <= MAX_VOLUME_RATIO.ln()
    };
    let selected: Vec<&Bead> = beads.iter().filter(is_single_bead).take(MAX_BEAD_COUNT).collect();
    let (first, center) = (selected.first()?, grid.sizes().map(|size| size / 2));

    // A centered PSF may have several lobes, a ring or a one-sided tail.
    let is_centered = match beads.len() {
        1 => {
            smoothed[grid.linear_index(center)] > 0.9 * peak
                || (first.center - to_dvec3(center)).abs().max_element() < 0.3
        }
        _ => {
            beads
                .iter()
                .all(|bead| ((bead.center - to_dvec3(center)) / first.widths).length() < 2.0)
                || background.abs() < 1e-6 * f64::from(peak) && beads.len() == 2
        }
    };
    if is_centered
        || values[grid.linear_index(center)] >= values.iter().copied().fold(0.0, f64::max)
            && beads.len() == 1
    {
        return None;
    }
    log::info!(
        "averaging {} of the {} beads in the PSF image, whose FWHM is about {} voxels",
        selected.len(),
        beads.len(),
        first.widths
    );
    let max_radius = if beads.len() == 1 { DVec3::MAX } else { RADIUS_IN_FWHMS * first.widths };
    let radius = to_dvec3(center).min(max_radius).ceil();
    let psf_grid = Grid::from(radius.to_array().map(|radius| 2 * radius as usize + 1));
    // The neighbors that are nearer than a bead to some voxel of its PSF.
    let list_neighbors = |bead: &&Bead| -> Vec<DVec3> {
        let offsets = beads.iter().map(|other| (other.center - bead.center) / first.widths);
        offsets
            .filter(|&offset| offset != DVec3::ZERO && offset.length() < 4.0 * RADIUS_IN_FWHMS)
            .collect()
    };
    let neighbors: Vec<_> = selected.iter().map(list_neighbors).collect();
    let average_voxel = |index: usize| {
        let offset = to_dvec3(psf_grid.unravel_index(index)) - radius;
        let (scaled, mut sum, mut total_weight) = (offset / first.widths, 0.0, f64::MIN_POSITIVE);
        for (bead, neighbors) in selected.iter().zip(&neighbors) {
            if neighbors
                .iter()
                .all(|&neighbor| scaled.distance_squared(neighbor) > scaled.length_squared())
                && let Some(value) = interpolate_cubic(values, grid, bead.center + offset)
            {
                (sum, total_weight) =
                    (sum + value - background, total_weight + f64::from(bead.peak));
            }
        }
        sum / total_weight
    };
    Some(((0..psf_grid.voxel_count()).into_par_iter().map(average_voxel).collect(), psf_grid))
}
