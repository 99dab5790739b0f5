//! A Gaussian component: its parameters and its rasterization.

use glam::{DMat3, DVec3};

use crate::analysis::coordinates::{compute_principal_axes, to_dvec3};
use crate::analysis::locate::geometry::{FrameGeometry, VoxelBox};

/// A Gaussian in local coordinates.
#[derive(Clone, Copy, Debug)]
pub struct Gaussian {
    pub amplitude: f64,
    pub center: DVec3,
    /// The upper triangular matrix that maps an offset from the center to standard deviations.
    pub whitening: DMat3,
    pub is_isotropic: bool,
    pub dimension_count: usize,
}

/// The extreme standard deviations of a Gaussian.
pub struct PrincipalAxes {
    pub min_width: f64,
    pub max_width: f64,
    /// The direction of the largest standard deviation.
    pub major_axis: DVec3,
}

/// The row and column of each free entry of [`Gaussian::whitening`], in parameter order.
const WHITENING_ENTRIES: [(usize, usize); 6] = [(0, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 2)];

impl Gaussian {
    pub fn new_isotropic(
        amplitude: f64,
        center: DVec3,
        width: f64,
        dimension_count: usize,
    ) -> Self {
        let whitening = DMat3::IDENTITY * width.recip();
        Self { amplitude, center, whitening, is_isotropic: true, dimension_count }
    }

    /// Returns an isotropic Gaussian of `width`, with the same amplitude and center.
    pub fn with_width(&self, width: f64) -> Self {
        Self::new_isotropic(self.amplitude, self.center, width, self.dimension_count)
    }

    /// Maps `point` to its offset from the center, in standard deviations.
    pub fn whiten_point(&self, point: DVec3) -> DVec3 {
        self.whitening * (point - self.center)
    }

    pub fn evaluate(&self, point: DVec3) -> f64 {
        self.amplitude * (-0.5 * self.whiten_point(point).length_squared()).exp()
    }

    /// Computes the geometric mean of the standard deviations along the principal axes.
    pub fn compute_width(&self) -> f64 {
        if self.is_isotropic {
            return self.whitening.x_axis.x.recip();
        }
        let diagonal = (0..self.dimension_count).map(|axis| self.whitening.col(axis)[axis]);
        diagonal.product::<f64>().powf(-1.0 / self.dimension_count as f64)
    }

    pub fn compute_principal_axes(&self) -> PrincipalAxes {
        if self.is_isotropic {
            let width = self.compute_width();
            return PrincipalAxes { min_width: width, max_width: width, major_axis: DVec3::X };
        }
        let precision = self.whitening.transpose() * self.whitening;
        let (eigenvalues, eigenvectors) =
            compute_principal_axes(self.dimension_count, |row, column| precision.col(column)[row]);
        PrincipalAxes {
            min_width: eigenvalues.max().sqrt().recip(),
            max_width: eigenvalues.min().abs().sqrt().recip(),
            major_axis: eigenvectors.col(eigenvalues.imin()),
        }
    }

    /// Returns the row and column of each free entry of `whitening`.
    pub fn get_whitening_entries(&self) -> &'static [(usize, usize)] {
        let size = if self.is_isotropic { 1 } else { self.dimension_count };
        &WHITENING_ENTRIES[..size * (size + 1) / 2]
    }

    /// Counts the parameters: the amplitude, the center and the free entries of `whitening`.
    pub fn count_parameters(&self) -> usize {
        1 + self.dimension_count + self.get_whitening_entries().len()
    }

    /// Returns a copy whose parameters are the first of `parameters`.
    pub fn with_parameters(mut self, parameters: &[f64]) -> Self {
        let (center, entries) = parameters[1..].split_at(self.dimension_count);
        self.amplitude = parameters[0];
        self.center.as_mut()[..center.len()].copy_from_slice(center);
        if self.is_isotropic {
            self.whitening = DMat3::IDENTITY * entries[0];
        }
        for (&(row, column), &value) in self.get_whitening_entries().iter().zip(entries) {
            self.whitening.col_mut(column)[row] = value;
        }
        self
    }

    /// Computes the box of the voxels within `radius` standard deviations of the center.
    pub fn compute_bounding_box(&self, radius: f64, geometry: &FrameGeometry) -> VoxelBox {
        let transform = (geometry.local_to_voxel * self.whitening.inverse()).transpose();
        let center = geometry.local_to_voxel * self.center;
        let get_half_extent = |axis: usize| radius * transform.col(axis).length();
        VoxelBox {
            start: [0, 1, 2].map(|axis| (center[axis] - get_half_extent(axis)).ceil() as usize),
            end: [0, 1, 2].map(|axis| {
                ((center[axis] + get_half_extent(axis) + 1.0) as usize)
                    .min(geometry.grid.sizes()[axis])
            }),
        }
    }

    /// Computes the x coordinates, in voxels, between which the grid row through the voxel position
    /// `row` is within `radius` standard deviations of the center. `row.x` must be 0.
    #[inline]
    pub fn find_chord(
        &self,
        row: DVec3,
        radius: f64,
        geometry: &FrameGeometry,
    ) -> Option<[f64; 2]> {
        let step = self.whitening * geometry.voxel_to_local.x_axis;
        let origin = self.whiten_point(geometry.voxel_to_local * row);
        let nearest_x = -origin.dot(step) / step.length_squared();
        let squared_half_chord = radius * radius - (origin + nearest_x * step).length_squared();
        (squared_half_chord >= 0.0).then(|| {
            let half_chord = (squared_half_chord / step.length_squared()).sqrt();
            [nearest_x - half_chord, nearest_x + half_chord]
        })
    }

    /// Passes the index of each voxel within `radius` standard deviations of the center, and the
    /// value there for an amplitude of 1, to `visit_voxel`.
    pub fn visit_voxels(
        &self,
        radius: f64,
        geometry: &FrameGeometry,
        mut visit_voxel: impl FnMut(usize, f64),
    ) {
        let bounds = self.compute_bounding_box(radius, geometry);
        let step = self.whitening * geometry.voxel_to_local.x_axis;
        let curvature = step.length_squared();
        let ratio_decay = (-curvature).exp();
        for row in bounds.iter_rows([1; 3]) {
            let Some([min_x, max_x]) = self.find_chord(to_dvec3(row), radius, geometry) else {
                continue;
            };
            let (start, end) =
                (min_x.ceil() as usize, ((max_x + 1.0) as usize).min(geometry.grid.width));
            // Along a row, the ratio of consecutive values is a geometric sequence.
            let offset =
                self.whiten_point(geometry.voxel_to_local * to_dvec3(row).with_x(start as f64));
            let mut value = (-0.5 * offset.length_squared()).exp();
            let mut ratio = (-offset.dot(step) - 0.5 * curvature).exp();
            let row_index = geometry.grid.linear_index(row);
            for x in start..end {
                visit_voxel(row_index + x, value);
                (value, ratio) = (value * ratio, ratio * ratio_decay);
            }
        }
    }
}
