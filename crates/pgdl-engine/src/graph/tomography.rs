//! The projectors of computed tomography.

use super::{Graph, Kernel, Shape, Tensor};
use crate::Grid;

/// The geometry of a circular scan about the z axis, which passes through pixel `width / 2` of each
/// square slice. Lengths are in voxels, and the detector is scaled to the plane of that axis.
///
/// In a view with the direction `(cos, sin)`, the detector runs along `(cos, -sin)` and the central
/// ray along `(sin, cos)`, as in scikit-image's `radon`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScanGeometry {
    /// The detector index onto which the rotation axis projects.
    pub axis_position: f64,
    /// The source, or `None` for a parallel beam.
    pub source: Option<PointSource>,
}

/// The source of a fan or cone beam onto a flat detector, whose projector is distance-driven.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PointSource {
    /// The distance to the rotation axis. See [`PointSource::MIN_DISTANCE_RATIO`].
    pub distance: f64,
    /// Whether the source lies in the central plane only. Otherwise each slice has its own fan.
    pub is_cone: bool,
    /// Whether each voxel is weighted by its magnification, as filtered back-projection of a fan
    /// beam requires.
    pub is_magnification_weighted: bool,
}

impl PointSource {
    /// The least `distance`, relative to the width of a slice and of the detector about the axis.
    pub const MIN_DISTANCE_RATIO: f64 = 0.8;
}

impl Graph {
    /// Computes the line integrals through the square `slices`. The result has `detector_count`
    /// voxels along x, one row per view, and one plane per slice or detector row.
    ///
    /// `directions` is a [matrix](Shape::matrix) of each view's cosine and sine.
    pub fn project(
        &mut self,
        slices: Tensor,
        directions: Tensor,
        geometry: ScanGeometry,
        detector_count: usize,
    ) -> Tensor {
        let Grid { width, height, depth } = slices.shape.grid;
        assert_eq!(width, height, "expected square slices");
        let grid = Grid::volume(detector_count, directions.shape.voxel_count(), depth);
        self.push_radon([slices, directions], geometry, false, grid)
    }

    /// Applies the exact adjoint of [`Graph::project`] to `sinograms`, for slices of `width`.
    pub fn back_project(
        &mut self,
        sinograms: Tensor,
        directions: Tensor,
        geometry: ScanGeometry,
        width: usize,
    ) -> Tensor {
        assert_eq!(sinograms.shape.grid.height, directions.shape.voxel_count());
        let grid = Grid::volume(width, width, sinograms.shape.grid.depth);
        self.push_radon([sinograms, directions], geometry, true, grid)
    }

    fn push_radon(
        &mut self,
        [input, directions]: [Tensor; 2],
        geometry: ScanGeometry,
        is_adjoint: bool,
        grid: Grid,
    ) -> Tensor {
        assert_eq!(input.shape, Shape::new(1, input.shape.grid, 1));
        assert_eq!(directions.shape, Shape::matrix(directions.shape.voxel_count(), 2));
        let max_width = grid.width.max(input.shape.grid.width) as f64;
        let min_distance = PointSource::MIN_DISTANCE_RATIO * max_width;
        assert!(geometry.source.is_none_or(|source| source.distance >= min_distance));
        let kernel = Kernel::Radon { geometry, is_adjoint };
        self.push_kernel(kernel, &[input, directions], Shape::new(1, grid, 1))
    }
}
