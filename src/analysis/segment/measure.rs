//! Measures and classifies the objects of one frame.

use glam::DVec3;
use pgdl_image::statistics::{compute_median, estimate_robust_std};
use serde::Serialize;

use super::field::{FieldClass, classify_field};
use super::prediction::compute_sigmoid;
use super::shape::{Contour, ShapeClass};
use crate::analysis::coordinates::{CoordinateSystem, iter_face_neighbors};

/// The background is sampled at these distances in voxels from an object, beyond its blurred edge.
const BACKGROUND_DISTANCES: std::ops::RangeInclusive<usize> = 3..=5;
/// If a smaller fraction of a contour faces the background, the rest is fitted too.
const MIN_FREE_CONTOUR_FRACTION: f64 = 0.3;
/// The largest number of points to which a shape or a field is fitted.
const MAX_FIT_POINT_COUNT: usize = 600;

/// The measurements of one object. Positions and sizes are in world units, or in voxels if the
/// image has no geometry.
#[derive(Clone, Debug, Serialize)]
pub struct SegmentedObject {
    /// The object's value in the label image.
    pub label: usize,
    /// The zero-based index of the object's frame in the label image.
    pub frame: usize,
    /// The centroid of the object's voxels.
    pub centre: [f64; 3],
    /// The number of voxels.
    pub voxels: usize,
    /// The volume, or the area in 2D.
    pub size: f64,
    /// The radius of a ball or a disc of the same `size`.
    pub radius: f64,
    /// The mean of the object's values, in the selected channel or the mean of all channels.
    pub mean: f64,
    /// `mean` minus the median of the surrounding background. `None` if no background surrounds
    /// the object.
    pub contrast: Option<f64>,
    /// The shape that best fits the part of the contour that touches no other object.
    pub shape: ShapeClass,
    /// The intensity pattern that best fits the object's values.
    pub field: FieldClass,
    /// The network's foreground probability, averaged over the object's voxels.
    pub confidence: f64,
    /// Whether the image border, the mask or NaN truncates the object, so that `size` is too small.
    pub is_cut: bool,
    /// The intensities in each channel. Empty if the image has one channel.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub channels: Vec<ObjectIntensity>,
}

/// The intensity of one object in one channel.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ObjectIntensity {
    /// The mean of the object's values.
    pub mean: f64,
    /// `mean` minus the median of the surrounding background, if there is any.
    pub contrast: Option<f64>,
}

/// The images of one frame from which its objects are measured.
pub struct LabelledFrame<'a> {
    pub frame_index: usize,
    pub coordinate_system: &'a CoordinateSystem,
    pub labels: &'a [u32],
    pub object_logits: &'a [f32],
    /// The segmented values, with NaN for masked voxels.
    pub values: &'a [f32],
    pub channels: &'a [Vec<f32>],
}

/// What lies on and around the surface of one object.
#[derive(Default)]
struct Surface {
    /// The contour points that face the background, in local coordinates.
    free_points: Vec<DVec3>,
    /// The contour points that face another object.
    shared_points: Vec<DVec3>,
    background_indices: Vec<usize>,
    /// The voxels that have no face on the surface.
    interior_indices: Vec<usize>,
    is_cut: bool,
}

/// Selects at most [`MAX_FIT_POINT_COUNT`] evenly spaced `items`.
fn subsample<T: Copy>(items: &[T]) -> impl Iterator<Item = T> {
    let count = items.len().min(MAX_FIT_POINT_COUNT);
    (0..count).map(move |index| items[index * items.len() / count])
}

impl LabelledFrame<'_> {
    /// Measures the object that consists of `voxels`, and gives it the number `label`.
    pub fn measure_object(&self, voxels: &[usize], label: usize) -> SegmentedObject {
        let (coordinates, voxel_count) = (self.coordinate_system, voxels.len() as f64);
        let surface = self.trace_surface(voxels);
        let centroid =
            voxels.iter().map(|&index| coordinates.map_index_to_local(index)).sum::<DVec3>()
                / voxel_count;
        let size = voxel_count * coordinates.compute_voxel_volume();
        let radius = coordinates.compute_equivalent_radius(size);
        let local_radius = radius / coordinates.unit_length;
        let normalize_point = |point: DVec3| (point - centroid) / local_radius;
        let measure_intensity = |values: &[f32]| {
            let collect_finite = |indices: &[usize]| -> Vec<f32> {
                indices.iter().map(|&index| values[index]).filter(|value| !value.is_nan()).collect()
            };
            let (inside, mut background) =
                (collect_finite(voxels), collect_finite(&surface.background_indices));
            let mean = inside.iter().copied().map(f64::from).sum::<f64>() / inside.len() as f64;
            let contrast = (!background.is_empty()).then(|| mean - compute_median(&mut background));
            ObjectIntensity { mean, contrast }
        };
        let ObjectIntensity { mean, contrast } = measure_intensity(self.values);

        let Surface { free_points, shared_points, .. } = &surface;
        let free_fraction =
            free_points.len() as f64 / (free_points.len() + shared_points.len()) as f64;
        let contour_points = match free_fraction < MIN_FREE_CONTOUR_FRACTION {
            true => &[&free_points[..], shared_points].concat(),
            false => free_points,
        };
        let contour = Contour {
            points: &subsample(contour_points).map(normalize_point).collect::<Vec<_>>(),
            dimension_count: coordinates.dimension_count,
            voxel_length: self.compute_rms_voxel_length() / local_radius,
        };
        let (field_indices, noise_sigma) = self.sample_interior(&surface.interior_indices);
        let field_samples: Vec<_> = field_indices
            .into_iter()
            .map(|index| {
                (normalize_point(coordinates.map_index_to_local(index)), self.values[index].into())
            })
            .collect();
        let probabilities =
            voxels.iter().map(|&index| f64::from(compute_sigmoid(self.object_logits[index])));
        SegmentedObject {
            label,
            frame: self.frame_index,
            centre: coordinates.map_local_to_world(centroid).into(),
            voxels: voxels.len(),
            size,
            radius,
            mean,
            contrast,
            shape: contour.classify_shape(),
            field: classify_field(
                &field_samples,
                coordinates.dimension_count,
                contrast.unwrap_or(0.0),
                noise_sigma,
            ),
            confidence: probabilities.sum::<f64>() / voxel_count,
            is_cut: surface.is_cut,
            channels: self.channels.iter().map(|channel| measure_intensity(channel)).collect(),
        }
    }

    /// Computes the root mean square of the voxel sizes, in local units.
    fn compute_rms_voxel_length(&self) -> f64 {
        let densities = self.coordinate_system.compute_voxels_per_unit();
        let squares =
            densities.into_iter().filter(|&density| density > 0.0).map(|density| density.powi(-2));
        (squares.sum::<f64>() / self.coordinate_system.dimension_count as f64).sqrt()
    }

    fn trace_surface(&self, voxels: &[usize]) -> Surface {
        let (coordinates, labels) = (self.coordinate_system, self.labels);
        let mut surface = Surface::default();
        for &index in voxels {
            let (mut neighbor_count, mut is_interior) = (0, true);
            for neighbor in iter_face_neighbors(coordinates.grid, index) {
                neighbor_count += 1;
                if labels[neighbor] == labels[index] {
                    continue;
                }
                is_interior = false;
                let [inner, outer] =
                    [index, neighbor].map(|index| coordinates.map_index_to_local(index));
                if labels[neighbor] != 0 {
                    surface.shared_points.push(inner.midpoint(outer));
                } else if self.values[neighbor].is_nan() {
                    surface.is_cut = true;
                } else {
                    // The contour lies where the interpolated probability is one half.
                    let [inner_probability, outer_probability] = [index, neighbor]
                        .map(|index| f64::from(compute_sigmoid(self.object_logits[index])));
                    let fraction = (inner_probability - 0.5)
                        / (inner_probability - outer_probability).max(1e-6);
                    surface.free_points.push(inner.lerp(outer, fraction.clamp(0.0, 1.0)));
                    surface.background_indices.extend(self.iter_background_ray(index, neighbor));
                }
            }
            surface.is_cut |= neighbor_count < 2 * coordinates.dimension_count;
            surface.interior_indices.extend(is_interior.then_some(index));
        }
        surface
    }

    /// Follows the line from `index` through `neighbor` until it meets an object, and yields its
    /// voxels at the [`BACKGROUND_DISTANCES`].
    fn iter_background_ray(&self, index: usize, neighbor: usize) -> impl Iterator<Item = usize> {
        let steps = std::iter::successors(Some((index, neighbor)), |&(previous, current)| {
            iter_face_neighbors(self.coordinate_system.grid, current)
                .find(|&next| next + previous == 2 * current)
                .map(|next| (current, next))
        });
        let ray = steps.map(|(_, current)| current).take(*BACKGROUND_DISTANCES.end());
        ray.take_while(|&index| self.labels[index] == 0).skip(BACKGROUND_DISTANCES.start() - 1)
    }

    /// Selects voxels that are clear of the object's blurred edge, and estimates their noise sigma.
    fn sample_interior(&self, interior_indices: &[usize]) -> (Vec<usize>, f64) {
        let iter_neighbors = |index| iter_face_neighbors(self.coordinate_system.grid, index);
        let is_clear_of_edge = |&index: &usize| {
            iter_neighbors(index)
                .flat_map(iter_neighbors)
                .all(|other| self.labels[other] == self.labels[index])
        };
        let indices: Vec<usize> = subsample(interior_indices).filter(is_clear_of_edge).collect();
        let differences = indices.iter().flat_map(|&index| {
            iter_neighbors(index).map(move |neighbor| self.values[neighbor] - self.values[index])
        });
        let noise_sigma = estimate_robust_std(&differences.collect::<Vec<_>>()) / 2f64.sqrt();
        (indices, noise_sigma)
    }
}
